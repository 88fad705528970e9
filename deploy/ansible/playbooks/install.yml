---
- name: Install apiserver-lb
  ansible.builtin.import_playbook: ../install.yml
