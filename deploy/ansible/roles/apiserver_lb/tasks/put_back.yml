---
# Stops the agent for the manifests in apiserver_lb_successors. eBPF goes on forwarding without the agent, so a proxy
# takes over without a gap.
- name: Bridge the gap
  vars:
    apiserver_lb_bridge: up
  ansible.builtin.import_tasks: bridge.yml

- name: Stop the agent
  ansible.builtin.import_tasks: stop.yml

# One that kubespray has written since is the newer.
- name: Put back what was set aside
  ansible.builtin.command:
    argv: [mv, "{{ apiserver_lb_aside }}/{{ item }}", "{{ apiserver_lb_manifests }}/"]
    creates: "{{ apiserver_lb_manifests }}/{{ item }}"
  loop: "{{ apiserver_lb_successors }}"

# A connect would succeed through eBPF as well, so this looks for the listener. kubelet's back-off is up to five minutes.
- name: Wait for that proxy to listen
  when: apiserver_lb_node.kubelet_runs and apiserver_lb_successors | intersect(apiserver_lb_proxies) | length > 0 and not ansible_check_mode
  ansible.builtin.command: ss -Hltn src 127.0.0.1:{{ apiserver_lb_port }}
  register: apiserver_lb_listeners
  changed_when: false
  retries: "{{ [180, apiserver_lb_retries | int] | max }}"
  delay: 2
  until: apiserver_lb_listeners.stdout | length > 0

- name: Give the proxy its clients
  vars:
    apiserver_lb_bridge: down
  ansible.builtin.import_tasks: bridge.yml
