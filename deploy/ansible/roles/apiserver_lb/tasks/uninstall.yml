---
- name: Go back to what ran before apiserver-lb
  ansible.builtin.import_tasks: put_back.yml

- name: Remove the programs and what is still set aside
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: ["{{ apiserver_lb_bin }}/apiserver-lb", "{{ apiserver_lb_lbctl }}", "{{ apiserver_lb_aside }}"]
