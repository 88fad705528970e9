---
# Goes back to the proxy that the inventory names, and to kube-vip, also on nodes that never had them.
- name: Make kubespray's groups
  ansible.builtin.import_playbook: parts/groups.yml

- name: Check every node before changing any
  hosts: kube_control_plane:kube_node:calico_rr
  become: true
  gather_facts: false
  max_fail_percentage: 0
  tags: [always, apiserver-lb]
  vars:
    apiserver_lb_wrapped: true
  tasks:
    - name: Run the role's may_uninstall.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: may_uninstall

- name: Make room for kubespray's proxy
  hosts: kube_control_plane:kube_node:calico_rr
  become: true
  gather_facts: false
  max_fail_percentage: 0
  serial: "{{ apiserver_lb_serial | default([1, '20%']) }}"
  tags: [always, apiserver-lb]
  tasks:
    - name: Run the role's make_room.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: make_room

- name: Run kubespray's cluster.yml
  vars:
    apiserver_lb_checkout: "{{ apiserver_lb_kubespray | default(lookup('ansible.builtin.env', 'PWD')) | realpath }}"
  ansible.builtin.import_playbook: >-
    {{ apiserver_lb_checkout ~ '/cluster.yml'
       if apiserver_lb_kubespray is defined or (apiserver_lb_checkout ~ '/playbooks/boilerplate.yml') is file
       else 'kubernetes_sigs.kubespray.cluster' }}

- name: Uninstall apiserver-lb
  ansible.builtin.import_playbook: uninstall.yml
  tags: [always, apiserver-lb]
