---
# What a wrapper does before kubespray's playbook: every node gets its agent, so that it can join through it.
- name: Make kubespray's groups
  ansible.builtin.import_playbook: groups.yml

- name: See which nodes kubespray must bootstrap first
  hosts: kube_control_plane:kube_node:calico_rr
  become: true
  gather_facts: false
  max_fail_percentage: 0
  tasks:
    - name: Run the role's bootstrap.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: bootstrap

- name: Run kubespray's playbooks/facts.yml
  vars:
    apiserver_lb_checkout: "{{ apiserver_lb_kubespray | default(lookup('ansible.builtin.env', 'PWD')) | realpath }}"
  ansible.builtin.import_playbook: >-
    {{ apiserver_lb_checkout ~ '/playbooks/facts.yml'
       if apiserver_lb_kubespray is defined or (apiserver_lb_checkout ~ '/playbooks/boilerplate.yml') is file
       else 'kubernetes_sigs.kubespray.facts' }}
  when: apiserver_lb_lacks | default([]) | length > 0

- name: Install apiserver-lb
  ansible.builtin.import_playbook: ../install.yml
  vars:
    apiserver_lb_wrapped: true
