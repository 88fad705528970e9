---
- name: Read the clock
  ansible.builtin.set_fact:
    apiserver_lb_written_at: "{{ now().timestamp() }}"

# After a change, only an agent that is younger than the change counts.
- name: Wait for the agent to be ready
  ansible.builtin.command: "{{ apiserver_lb_lbctl }} status -o json"
  register: apiserver_lb_status
  changed_when: false
  retries: "{{ apiserver_lb_retries }}"
  delay: 2
  until: >-
    apiserver_lb_status.rc == 0 and (apiserver_lb_written is not changed
    or (apiserver_lb_status.stdout | from_json).agent.uptime_seconds < now().timestamp() - apiserver_lb_written_at | float + 1)
