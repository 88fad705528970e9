---
# Installs apiserver-lb, migrates from nginx, haproxy or kube-vip, upgrades, and follows changes to the inventory.
# No play uses any_errors_fatal, which from ansible-core 2.17 would cut a failed node's rollback short.
- name: Make kubespray's groups
  ansible.builtin.import_playbook: playbooks/parts/groups.yml

- name: Check every node before changing any
  hosts: kube_control_plane:kube_node:calico_rr
  become: true
  gather_facts: false
  max_fail_percentage: 0
  tasks:
    - name: Run the role's may_install.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: may_install

- name: Put the programs on every node
  hosts: kube_control_plane:kube_node:calico_rr
  become: true
  gather_facts: false
  max_fail_percentage: 0
  tasks:
    - name: Run the role's prepare.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: prepare

- name: Let the nodes watch the list of apiservers and keep the floating VIP's Lease
  hosts: kube_control_plane[0]
  become: true
  gather_facts: false
  max_fail_percentage: 0
  vars:
    apiserver_lb_rights: apply
  tasks:
    - name: Run the role's rights.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: rights

- name: Switch one worker, and then the rest in batches
  hosts: kube_node:calico_rr:!kube_control_plane
  become: true
  gather_facts: false
  max_fail_percentage: 0
  serial: "{{ apiserver_lb_serial | default([1, '20%']) }}"
  tasks:
    - name: Run the role's main.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: main

- name: Switch the control plane, one node at a time
  hosts: kube_control_plane
  become: true
  gather_facts: false
  max_fail_percentage: 0
  serial: 1
  tasks:
    - name: Run the role's main.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: main

- name: Publish the VIP in Calico's ConfigMap
  hosts: kube_control_plane[0]
  become: true
  gather_facts: false
  max_fail_percentage: 0
  vars:
    apiserver_lb_calico: publish
  tasks:
    - name: Run the role's calico.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: calico
