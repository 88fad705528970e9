---
- name: Stop and remove the unit  # noqa: command-instead-of-module
  ansible.builtin.shell:
    cmd: systemctl disable --now apiserver-lb && rm {{ apiserver_lb_files.systemd }} && systemctl daemon-reload
    removes: "{{ apiserver_lb_files.systemd }}"
  register: apiserver_lb_unit_removed
