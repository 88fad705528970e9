---
- name: Uninstall apiserver-lb
  ansible.builtin.import_playbook: ../uninstall.yml
