---
# After a change, only an agent that is younger than the change counts.
- name: Wait for the agent
  vars:
    apiserver_lb_now: "{{ apiserver_lb_status.stdout | default('{}', true) | from_json }}"
  ansible.builtin.command:
    argv: ["{{ apiserver_lb_lbctl }}", status, -o, json]
  register: apiserver_lb_status
  changed_when: false
  failed_when: apiserver_lb_status.rc != 0 and apiserver_lb_must_be_ready | default(true)
  retries: "{{ apiserver_lb_retries }}"
  delay: 2
  until:
    - apiserver_lb_now.agent.uptime_seconds is defined
    - not apiserver_lb_differs | bool or apiserver_lb_now.agent.uptime_seconds < now().timestamp() - apiserver_lb_written_at | float + 1
    - (apiserver_lb_now.ready if apiserver_lb_must_be_ready | default(true)
      else apiserver_lb_now.vips | selectattr('state', '==', 'unserved') | list | length == 0)
