---
# Undoes install.yml, and puts back the proxy that it replaced.
- name: Make kubespray's groups
  ansible.builtin.import_playbook: playbooks/parts/groups.yml

- name: Check every node before changing any
  hosts: kube_control_plane:kube_node:calico_rr
  become: true
  gather_facts: false
  max_fail_percentage: 0
  tasks:
    - name: Run the role's may_uninstall.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: may_uninstall

- name: Restore Calico's ConfigMap
  hosts: kube_control_plane[0]
  become: true
  gather_facts: false
  max_fail_percentage: 0
  vars:
    apiserver_lb_calico: restore
  tasks:
    - name: Run the role's calico.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: calico

- name: Switch one worker back, and then the rest in batches
  hosts: kube_node:calico_rr:!kube_control_plane
  become: true
  gather_facts: false
  max_fail_percentage: 0
  serial: "{{ apiserver_lb_serial | default([1, '20%']) }}"
  tasks:
    - name: Run the role's uninstall.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: uninstall

- name: Switch the control plane back, one node at a time
  hosts: kube_control_plane
  become: true
  gather_facts: false
  max_fail_percentage: 0
  serial: 1
  tasks:
    - name: Run the role's uninstall.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: uninstall

- name: Take back the nodes' rights
  hosts: kube_control_plane[0]
  become: true
  gather_facts: false
  max_fail_percentage: 0
  vars:
    apiserver_lb_rights: delete
  tasks:
    - name: Run the role's rights.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: rights
