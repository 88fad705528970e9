---
# Undoes install.yml, and puts back the proxy that it replaced.
- name: Check every node before changing any
  hosts: kube_control_plane:kube_node
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: may_uninstall

- name: Restore Calico's ConfigMap
  hosts: kube_control_plane[0]
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars:
    apiserver_lb_calico: restore
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: calico

- name: Switch one node back, and then the rest in batches
  hosts: kube_node:kube_control_plane
  become: true
  gather_facts: false
  any_errors_fatal: true
  serial: "{{ apiserver_lb_serial | default([1, '20%']) }}"
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: uninstall
