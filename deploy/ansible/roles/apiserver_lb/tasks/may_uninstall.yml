---
- name: Look at the node
  ansible.builtin.import_tasks: look.yml

- name: Check that kubelet will still reach an apiserver
  when: apiserver_lb_manifest in apiserver_lb_paths and not apiserver_lb_is_control_plane | bool
  ansible.builtin.assert:
    quiet: true
    that: apiserver_lb_clients_moved | bool or apiserver_lb_paths | select('search', '(nginx-proxy|haproxy).yml$') | length > 0
    fail_msg: >-
      This node has no former proxy to go back to. Have kubespray install one, or point kubelet and kube-proxy
      elsewhere and set apiserver_lb_clients_moved.
