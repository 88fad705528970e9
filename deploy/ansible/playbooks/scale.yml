---
# Adds workers, with apiserver-lb.
- name: Serve every node first
  ansible.builtin.import_playbook: parts/before.yml
  tags: [always, apiserver-lb]

- name: Run kubespray's scale.yml
  vars:
    apiserver_lb_checkout: "{{ apiserver_lb_kubespray | default(lookup('ansible.builtin.env', 'PWD')) | realpath }}"
  ansible.builtin.import_playbook: >-
    {{ apiserver_lb_checkout ~ '/scale.yml'
       if apiserver_lb_kubespray is defined or (apiserver_lb_checkout ~ '/playbooks/boilerplate.yml') is file
       else 'kubernetes_sigs.kubespray.scale' }}

- name: Finish
  ansible.builtin.import_playbook: parts/after.yml
  tags: [always, apiserver-lb]
