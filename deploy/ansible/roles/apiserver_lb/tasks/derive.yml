---
# Works out a node's future from the inventory and the survey. It changes nothing.
- name: Survey the node
  ansible.builtin.import_tasks: survey.yml

- name: Find the node's addresses
  when: ansible_facts.default_ipv4 is not defined or ansible_facts.default_ipv6 is not defined
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", network]

- name: Find those of the control-plane nodes outside --limit  # noqa: run-once[task]
  when: hostvars[item].ansible_facts.default_ipv4 is not defined
        and hostvars[item]['ip' if hostvars[item].ipv4_stack | default(true) | bool else 'ip6'] is not defined
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", network]
  loop: "{{ groups['kube_control_plane'] | difference(ansible_play_hosts_all) }}"
  delegate_to: "{{ item }}"
  delegate_facts: true
  run_once: true
  ignore_unreachable: true

- name: Work out the addresses
  ansible.builtin.set_fact:
    apiserver_lb_addresses: "{{ apiserver_lb_find_addresses }}"

- name: Give them kubespray's names, which the inventory may use
  ansible.builtin.set_fact:
    main_ip: "{{ apiserver_lb_addresses[inventory_hostname][0] | trim('[]') }}"
    main_access_ip: "{{ apiserver_lb_addresses[inventory_hostname][1] | trim('[]') }}"

- name: Work out the VIPs and the form
  ansible.builtin.set_fact:
    apiserver_lb_ports: "{{ apiserver_lb_find_ports }}"
    apiserver_lb_floating: "{{ apiserver_lb_find_floating }}"
    apiserver_lb_future_form: >-
      {{ apiserver_lb_form if apiserver_lb_form != 'auto' else
         apiserver_lb_present_form or ('systemd' if apiserver_lb_node.has_systemd else 'static-pod') }}

- name: Work out the flags, and what they replace
  ansible.builtin.set_fact:
    apiserver_lb_args: >-
      {{ ['--vip=' ~ apiserver_lb_loopback_vips | join(','), '--backend=' ~ apiserver_lb_seeds | join(','),
          '--kubeconfig=' ~ apiserver_lb_config ~ '/kubelet.conf', '--calico-configmap=never']
         + ([] if apiserver_lb_pods == 'auto' else ['--pods=' ~ (apiserver_lb_pods or 'off')])
         + (['--drain-on-cordon'] if apiserver_lb_drain_on_cordon | bool and 'kube_control_plane' in group_names else [])
         + apiserver_lb_floating_args
         + (['--health-addr=127.0.0.1:' ~ loadbalancer_apiserver_healthcheck_port] if loadbalancer_apiserver_healthcheck_port is defined else [])
         + apiserver_lb_extra_args }}
    apiserver_lb_replaced: >-
      {{ apiserver_lb_node.manifests
         | select('in', apiserver_lb_proxies + (['kube-vip.yml'] if apiserver_lb_floating and not apiserver_lb_has_kube_vip | bool else [])) | list }}

- name: Work out which VIPs would go
  vars:
    apiserver_lb_served: "{{ apiserver_lb_present_vips + apiserver_lb_node.kube_vip_serves }}"
    apiserver_lb_kept: >-
      {{ apiserver_lb_args | join(' ') | regex_findall(apiserver_lb_vip_pattern) | join(',') | split(',')
         + ([] if 'kube-vip.yml' in apiserver_lb_replaced else apiserver_lb_node.kube_vip_serves) }}
  ansible.builtin.set_fact:
    apiserver_lb_lost: "{{ apiserver_lb_lost_vips }}"

- name: Work out what stands in the way
  ansible.builtin.set_fact:
    apiserver_lb_refusals: "{{ apiserver_lb_conflicts | selectattr('if') | map(attribute='then') | list }}"
