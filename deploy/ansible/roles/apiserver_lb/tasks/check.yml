---
# An agent keeps the port free for its node's own apiserver, until that is drained while it does not run.
- name: Tell the agent whether this node is to run an apiserver
  vars:
    apiserver_lb_address: "{{ apiserver_lb_addresses[inventory_hostname][0] }}:{{ apiserver_lb_backend_port }}"
  when: apiserver_lb_differs and apiserver_lb_address in (apiserver_lb_status.stdout | from_json).backends | map(attribute='address')
  ansible.builtin.command:
    argv: ["{{ apiserver_lb_lbctl }}", "{{ 'undrain' if apiserver_lb_is_control_plane | bool else 'drain' }}", "{{ apiserver_lb_address }}"]
  changed_when: true

- name: Wait for the agent to serve each VIP, or to leave it to this node's apiserver
  ansible.builtin.command:
    argv: ["{{ apiserver_lb_lbctl }}", status, -o, json]
  register: apiserver_lb_status
  changed_when: false
  retries: "{{ apiserver_lb_retries }}"
  delay: 2
  until: >-
    apiserver_lb_status.rc == 0 and (apiserver_lb_status.stdout | from_json).vips | map(attribute='state')
    | difference(['serving', 'yielded'] if apiserver_lb_is_control_plane | bool else ['serving']) | length == 0

- name: Call the API
  ansible.builtin.import_tasks: call.yml
