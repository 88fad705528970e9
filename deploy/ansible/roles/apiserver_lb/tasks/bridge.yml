---
# apiserver_lb_bridge is `up` or `down`. The programs that the node had are the ones that are known to work.
- name: Bring the bridge over the proxy's gap {{ apiserver_lb_bridge }}  # noqa: ignore-errors
  when: apiserver_lb_needs_bridge | bool
  ansible.builtin.command:
    argv: >-
      {{ ['sh', '-s', apiserver_lb_bridge, apiserver_lb_node.lbctl | dirname ~ '/apiserver-lb',
          apiserver_lb_seen.backends | selectattr('state', '==', 'ready') | map(attribute='address') | join(',')] + apiserver_lb_present_vips }}
    stdin: "{{ lookup('ansible.builtin.file', 'bridge.sh') }}"
  changed_when: false
  # A node that cannot have it has a short gap instead, and the output says why.
  ignore_errors: "{{ apiserver_lb_bridge == 'up' }}"
