---
# nginx and haproxy do not start while their health port is taken, so the agent goes to its own.
- name: Free the proxy's health port
  when:
    - apiserver_lb_present_form | length > 0 and apiserver_lb_successors | intersect(apiserver_lb_proxies) | length > 0
    - apiserver_lb_start_text != apiserver_lb_node[apiserver_lb_present_form]
  vars:
    apiserver_lb_start_form: "{{ apiserver_lb_present_form }}"
    apiserver_lb_start_text: >-
      {{ apiserver_lb_node[apiserver_lb_present_form]
         | regex_replace('(--health-addr=\S+:|port: )' ~ loadbalancer_apiserver_healthcheck_port | default(6480) ~ '\b', '\g<1>6480') }}
  block:
    - name: Note that the agent changes
      ansible.builtin.set_fact:
        apiserver_lb_differs: true

    - name: Start the agent on another port
      ansible.builtin.import_tasks: start.yml

    - name: Wait for it to be ready
      when: apiserver_lb_seen.ready | default(false) and not ansible_check_mode
      ansible.builtin.import_tasks: await.yml
