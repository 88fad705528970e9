---
# Resets a cluster. kubespray asks for confirmation, and knows nothing of units or eBPF, so it goes first.
- name: Run kubespray's reset.yml
  vars:
    apiserver_lb_checkout: "{{ apiserver_lb_kubespray | default(lookup('ansible.builtin.env', 'PWD')) | realpath }}"
  ansible.builtin.import_playbook: >-
    {{ apiserver_lb_checkout ~ '/reset.yml'
       if apiserver_lb_kubespray is defined or (apiserver_lb_checkout ~ '/playbooks/boilerplate.yml') is file
       else 'kubernetes_sigs.kubespray.reset' }}

- name: Remove apiserver-lb
  hosts: kube_control_plane:kube_node:calico_rr
  become: true
  gather_facts: false
  tags: [reset, apiserver-lb]
  tasks:
    - name: Run the role's purge.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: purge
