---
- name: Take eBPF out of the path
  ansible.builtin.command:
    argv: ["{{ apiserver_lb_lbctl }}", cleanup]
    removes: "{{ apiserver_lb_lbctl }}"
  register: apiserver_lb_cleaned
  changed_when: "'removed' in apiserver_lb_cleaned.stdout"
