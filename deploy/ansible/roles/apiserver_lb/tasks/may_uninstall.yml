---
- name: Survey the node
  ansible.builtin.import_tasks: survey.yml

- name: Work out what takes over
  vars:
    apiserver_lb_type: "{{ loadbalancer_apiserver_type | default('nginx') }}"
    apiserver_lb_is_local: "{{ loadbalancer_apiserver_localhost | default(loadbalancer_apiserver is not defined) | bool }}"
    apiserver_lb_to_come: >-
      {{ ((['nginx-proxy.yml'] if apiserver_lb_type == 'nginx' and apiserver_lb_is_local | bool else [])
          + (['haproxy.yml'] if apiserver_lb_type == 'haproxy' and apiserver_lb_is_local | bool else [])
          + (['kube-vip.yml'] if apiserver_lb_keeps_kube_vip | bool and apiserver_lb_is_control_plane | bool else []))
         if apiserver_lb_kubespray_follows | bool else [] }}
    apiserver_lb_known: "{{ apiserver_lb_to_come + apiserver_lb_node.manifests + apiserver_lb_node.aside }}"
    # A node that has since been promoted needs its port for the apiserver.
    apiserver_lb_has_room: "{{ not apiserver_lb_is_control_plane | bool or kube_apiserver_bind_address | default('::') not in ['0.0.0.0', '::'] }}"
  ansible.builtin.set_fact:
    apiserver_lb_successors: >-
      {{ (apiserver_lb_known | select('in', apiserver_lb_proxies) | list)[:1 if apiserver_lb_has_room | bool else 0]
         + (apiserver_lb_known | select('==', 'kube-vip.yml') | list)[:1] }}
    apiserver_lb_handed_over: >-
      {{ apiserver_lb_present_vips | reject('match', '127\.|\[::1\]') | list
         if 'kube-vip.yml' in apiserver_lb_to_come else
         apiserver_lb_node.kube_vip_serves if 'kube-vip.yml' in apiserver_lb_node.manifests else apiserver_lb_node.kube_vip_served }}
    apiserver_lb_calico_was_local: "{{ apiserver_lb_calico_was_local | default('Calico' in apiserver_lb_clients) }}"
    # kubespray then points the clients elsewhere, and this check runs again after it.
    apiserver_lb_clients_will_move: "{{ apiserver_lb_kubespray_follows | bool and not apiserver_lb_is_local | bool }}"

- name: Check that nothing loses its way to the API
  when: apiserver_lb_present_form | length > 0
  vars:
    apiserver_lb_ports_left: >-
      {{ ([apiserver_lb_port | int] if apiserver_lb_successors | intersect(apiserver_lb_proxies) else [])
         + ([apiserver_lb_backend_port | int] if apiserver_lb_is_control_plane | bool else []) }}
    # What we wrote for Calico is taken back first.
    apiserver_lb_stranded: >-
      {{ [] if apiserver_lb_clients_moved | bool or apiserver_lb_clients_will_move else
         apiserver_lb_clients | dict2items | rejectattr('value', 'in', apiserver_lb_ports_left) | map(attribute='key')
         | reject('==', 'Calico' if apiserver_lb_wrote_calico | bool and apiserver_lb_covers_all | bool else '') | list }}
    apiserver_lb_served: "{{ apiserver_lb_present_vips | reject('match', '127\\.|\\[::1\\]') | list }}"
    apiserver_lb_kept: "{{ apiserver_lb_handed_over }}"
    apiserver_lb_reasons:
      - if: "{{ apiserver_lb_stranded | length > 0 }}"
        then: >-
          This node has no former proxy to go back to, on the port at which {{ apiserver_lb_stranded | join(' and ') }}
          looks for the API.
          {{ "kubespray's proxy serves only loadbalancer_apiserver_port, so point that client there, and give kubespray --skip-tags kube-proxy."
             if apiserver_lb_successors | intersect(apiserver_lb_proxies) or apiserver_lb_is_control_plane | bool else
             'Set loadbalancer_apiserver_type to nginx or haproxy and run revert.yml.' }}
          If it no longer needs that port, set apiserver_lb_clients_moved.
      - if: "{{ not apiserver_lb_cluster_answers and not apiserver_lb_ports_left and not apiserver_lb_clients_moved | bool
                and apiserver_lb_node.kubelet_server | length > 0 }}"
        then: The cluster does not say where kube-proxy is pointed. If it does not need this node's VIP, set apiserver_lb_clients_moved.
      - if: "{{ apiserver_lb_lost_vips | length > 0 and not apiserver_lb_clients_moved | bool }}"
        then: >-
          Nothing would serve {{ apiserver_lb_lost_vips | join(' and ') }}. Enable kube-vip for it and run revert.yml, or
          set apiserver_lb_drop_vips: {{ apiserver_lb_lost_vips | to_json }}.
  ansible.builtin.assert:
    quiet: true
    that: apiserver_lb_reasons | selectattr('if') | list | length == 0
    fail_msg: "{{ apiserver_lb_reasons | selectattr('if') | map(attribute='then') | join(' ') }}"
