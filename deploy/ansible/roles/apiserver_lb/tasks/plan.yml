---
- name: Work out the node's future
  ansible.builtin.import_tasks: derive.yml

- name: Show the plan
  ansible.builtin.debug:
    msg:
      present: {form: "{{ apiserver_lb_present_form or 'none' }}", flags: "{{ apiserver_lb_present_args }}"}
      future: {form: "{{ apiserver_lb_future_form }}", flags: "{{ apiserver_lb_args }}"}
      replaces: "{{ apiserver_lb_replaced }}"
      refusals: "{{ apiserver_lb_refusals }}"

- name: Check that install.yml would run
  ansible.builtin.assert:
    quiet: true
    that: apiserver_lb_refusals | length == 0
    fail_msg: "{{ apiserver_lb_refusals | join(' ') }}"
