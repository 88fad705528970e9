---
- name: Make the directory for the BGP passwords
  ansible.builtin.file:
    path: "{{ apiserver_lb_passwords }}"
    state: directory
    mode: "0700"

- name: Write the BGP passwords
  when: item.password | length > 0
  ansible.builtin.copy:
    content: "{{ item.password }}\n"
    dest: "{{ apiserver_lb_passwords }}/peer-{{ apiserver_lb_index + 1 }}"
    mode: "0600"
    backup: true
  register: apiserver_lb_rewritten
  loop: "{{ apiserver_lb_peers }}"
  loop_control:
    index_var: apiserver_lb_index
  no_log: true
  diff: false
