---
# Removes the nodes in `node`. They need the API until kubespray has drained and reset them.
- name: Run kubespray's remove-node.yml
  vars:
    apiserver_lb_checkout: "{{ apiserver_lb_kubespray | default(lookup('ansible.builtin.env', 'PWD')) | realpath }}"
  ansible.builtin.import_playbook: >-
    {{ apiserver_lb_checkout ~ '/remove-node.yml'
       if apiserver_lb_kubespray is defined or (apiserver_lb_checkout ~ '/playbooks/boilerplate.yml') is file
       else 'kubernetes_sigs.kubespray.remove_node' }}

- name: Remove apiserver-lb
  hosts: "{{ node | default([]) }}"
  become: true
  gather_facts: false
  tags: [reset, apiserver-lb]
  tasks:
    - name: Run the role's purge.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: purge
      when: reset_nodes | default(true) | bool
