---
# eBPF goes on forwarding without the agent, so the former proxy takes over without a gap.
- name: Remove the static pod
  ansible.builtin.file:
    path: "{{ apiserver_lb_manifest }}"
    state: absent

- name: Wait for the agent to stop
  ansible.builtin.command:
    argv: ["{{ apiserver_lb_lbctl }}", status, -o, json]
    removes: "{{ apiserver_lb_lbctl }}"
  register: apiserver_lb_status
  changed_when: false
  failed_when: "'uptime_seconds' in apiserver_lb_status.stdout"
  retries: "{{ apiserver_lb_retries }}"
  delay: 2
  until: apiserver_lb_status is not failed

- name: Look at the node
  ansible.builtin.import_tasks: look.yml

- name: Put back what was set aside
  ansible.builtin.command:
    argv: [mv, "{{ item }}", "{{ apiserver_lb_manifests }}/"]
  # A node that has since been promoted needs its port for the apiserver.
  when: >-
    item is search('kube-vip.yml$') or not apiserver_lb_is_control_plane | bool
    or kube_apiserver_bind_address | default('0.0.0.0') not in ['0.0.0.0', '::']
  loop: "{{ apiserver_lb_paths | select('match', apiserver_lb_aside ~ '/') }}"
  changed_when: true

- name: See whether a proxy is to take over
  ansible.builtin.set_fact:
    apiserver_lb_has_successor: >-
      {{ apiserver_lb_live and not apiserver_lb_is_control_plane | bool
         and apiserver_lb_paths | select('search', '(nginx-proxy|haproxy).yml$') | length > 0 }}

# A connect would succeed through eBPF as well, so this looks for the listener. kubelet's back-off is up to five minutes.
- name: Wait for that proxy to listen
  when: apiserver_lb_has_successor | bool
  ansible.builtin.command: ss -Hltn sport = :{{ apiserver_lb_port }}
  register: apiserver_lb_listeners
  changed_when: false
  retries: 180
  delay: 2
  until: apiserver_lb_listeners.stdout | length > 0
