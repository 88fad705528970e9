---
# Has the agent run as apiserver_lb_start_form, from apiserver_lb_start_text, and in no other form. An agent waits for
# the one before it to stop, and eBPF forwards meanwhile.
- name: Bridge the gap
  when: apiserver_lb_differs | bool
  vars:
    apiserver_lb_bridge: up
  ansible.builtin.import_tasks: bridge.yml

- name: Read the clock
  ansible.builtin.set_fact:
    apiserver_lb_written_at: "{{ now().timestamp() }}"

- name: Write the unit or the static pod
  ansible.builtin.copy:
    content: "{{ apiserver_lb_start_text }}"
    dest: "{{ apiserver_lb_files[apiserver_lb_start_form] }}"
    mode: "{{ '0644' if apiserver_lb_start_form == 'systemd' else '0640' }}"
  register: apiserver_lb_written

- name: Start the unit
  when: apiserver_lb_start_form == 'systemd' and (apiserver_lb_node.systemd | length > 0 or not ansible_check_mode)
  ansible.builtin.systemd:
    name: apiserver-lb
    enabled: true
    daemon_reload: "{{ apiserver_lb_differs | bool }}"
    state: "{{ 'restarted' if apiserver_lb_differs | bool else 'started' }}"

- name: Remove the static pod
  when: apiserver_lb_start_form == 'systemd' and apiserver_lb_differs | bool
  ansible.builtin.file:
    path: "{{ apiserver_lb_files['static-pod'] }}"
    state: absent

- name: Remove the unit
  when: apiserver_lb_start_form == 'static-pod' and apiserver_lb_differs | bool
  ansible.builtin.import_tasks: stop_unit.yml

- name: End the bridge
  when: apiserver_lb_differs | bool and apiserver_lb_needs_bridge | bool
  block:
    - name: Wait for the new agent to take its VIPs
      vars:
        apiserver_lb_must_be_ready: false
      ansible.builtin.import_tasks: await.yml

    - name: Give the agent its clients
      vars:
        apiserver_lb_bridge: down
      ansible.builtin.import_tasks: bridge.yml
