---
- name: Remove the unit
  ansible.builtin.import_tasks: stop_unit.yml

- name: Remove the static pod
  ansible.builtin.file:
    path: "{{ apiserver_lb_files['static-pod'] }}"
    state: absent

- name: Wait for the agent to stop
  when: not ansible_check_mode
  ansible.builtin.command:
    argv: ["{{ apiserver_lb_lbctl }}", status, -o, json]
    removes: "{{ apiserver_lb_lbctl }}"
  register: apiserver_lb_status
  changed_when: false
  failed_when: "'uptime_seconds' in apiserver_lb_status.stdout"
  retries: "{{ apiserver_lb_retries }}"
  delay: 2
  until: apiserver_lb_status is not failed
