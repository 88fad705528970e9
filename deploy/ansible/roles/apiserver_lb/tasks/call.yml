---
- name: Call the API as kubelet does
  when: not apiserver_lb_is_control_plane | bool
  ansible.builtin.uri:
    url: https://localhost:{{ apiserver_lb_called_port | default(apiserver_lb_clients.kubelet) | default(apiserver_lb_port) }}/readyz
    ca_path: "{{ apiserver_lb_ca }}"
    use_proxy: false
    status_code: [200, 401, 403]
  register: apiserver_lb_answer
  retries: 2
  delay: 1
  until: apiserver_lb_answer is succeeded
