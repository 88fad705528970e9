---
- name: Plan the installation
  ansible.builtin.import_playbook: ../plan.yml
