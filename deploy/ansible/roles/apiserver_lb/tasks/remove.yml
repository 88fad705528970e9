---
# Removes what a stopped agent has left.
- name: Take eBPF out of the path
  ansible.builtin.import_tasks: cleanup.yml

- name: Remove the programs and what is still set aside
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop:
    - "{{ apiserver_lb_bin }}/apiserver-lb"
    - "{{ apiserver_lb_bin }}/lbctl"
    - "{{ apiserver_lb_releases }}"
    - "{{ apiserver_lb_aside }}"
    - "{{ apiserver_lb_passwords }}"
  diff: false

- name: Remove the passwords' directory, unless it holds something else  # noqa: deprecated-command-syntax
  ansible.builtin.command:
    argv: [rmdir, --ignore-fail-on-non-empty, "{{ apiserver_lb_passwords | dirname }}"]
    removes: "{{ apiserver_lb_passwords | dirname }}"
  changed_when: false
