---
# The floating VIP, from kube-vip's settings.
apiserver_lb_has_kube_vip: "{{ kube_vip_enabled | default(false) | bool }}"
apiserver_lb_keeps_kube_vip: "{{ apiserver_lb_has_kube_vip | bool and kube_vip_controlplane_enabled | default(false) | bool }}"

apiserver_lb_find_floating: >-
  {{ [kube_vip_address | default('', true)] | flatten | join(',') | split(',') | map('trim') | select | list
     if apiserver_lb_is_control_plane | bool and not apiserver_lb_keeps_kube_vip | bool else [] }}

# loadbalancer_apiserver may be another balancer, whose port says nothing about this address.
apiserver_lb_floating_port: >-
  {{ apiserver_lb_backend_port
     if loadbalancer_apiserver.address | default('') is match(apiserver_lb_address_pattern)
        and loadbalancer_apiserver.address not in apiserver_lb_floating
     else apiserver_lb_outer_port }}
apiserver_lb_address_pattern: '^(\d+\.\d+\.\d+\.\d+|[0-9a-fA-F:]*:[0-9a-fA-F:]*)$'

apiserver_lb_floating_vips: >-
  {{ apiserver_lb_floating | map('regex_replace', '^(.*:.*)$', '[\1]') | product([apiserver_lb_floating_port]) | map('join', ':') | list }}

apiserver_lb_forward: "{{ kube_vip_lb_fwdmethod | default('local', true) if kube_vip_lb_enable | default(false) | bool else 'auto' }}"

# A kube-vip that stays for Services keeps its sessions. `--announce` among the extra flags overrides all of this.
apiserver_lb_wants_bgp: >-
  {{ apiserver_lb_floating | length > 0 and kube_vip_bgp_enabled | default(false) | bool
     and apiserver_lb_extra_args | select('match', '--announce') | list | length == 0 }}
apiserver_lb_speaks_bgp: "{{ apiserver_lb_wants_bgp | bool and not apiserver_lb_has_kube_vip | bool }}"

# This holds passwords, so it never becomes a fact. kube-vip writes a peer as ADDRESS:AS[:PASSWORD[:MULTIHOP[:PORT]]].
apiserver_lb_peers: >-
  {%- set peers = [] -%}
  {%- if apiserver_lb_speaks_bgp | bool -%}
    {%- for text in [kube_vip_bgppeers | default([], true)] | flatten | join(',') | split(',') | select -%}
      {%- set parts = text | regex_findall('^(\[[0-9a-fA-F:]+\]|[\d.]+):(\d+)(?::([^:/]*)(?::(\w*)(?::(\d*))?)?)?$') -%}
      {%- set address, asn, password, multihop, port = parts[0] if parts else ['', '', '', '', ''] -%}
      {%- set _ = peers.append({'address': address ~ ':' ~ port if port else address | trim('[]'), 'asn': asn, 'password': password,
                                'multihop': multihop | lower in ['1', 't', 'true']}) -%}
    {%- endfor -%}
    {%- if kube_vip_bgp_peeraddress | default('', true) -%}
      {%- set _ = peers.append({'address': kube_vip_bgp_peeraddress, 'asn': kube_vip_bgp_peeras | default(65000),
                                'password': kube_vip_bgp_peerpass | default('', true) | string, 'multihop': false}) -%}
    {%- endif -%}
  {%- endif -%}
  {{ peers }}

apiserver_lb_password_backups: >-
  {{ apiserver_lb_rewritten.results | default([]) | selectattr('backup_file', 'defined') | map(attribute='backup_file') | select | list }}

apiserver_lb_peer_flags: >-
  {%- set flags, source = [], kube_vip_bgp_sourceip | default('', true) | trim -%}
  {%- for peer in apiserver_lb_peers -%}
    {%- set _ = flags.append([peer.address, 'asn=' ~ peer.asn,
                              'password-file=' ~ apiserver_lb_passwords ~ '/peer-' ~ loop.index if peer.password else '',
                              'source=' ~ source if source else '', 'multihop' if peer.multihop else ''] | select | join(',')) -%}
  {%- endfor -%}
  {{ flags }}

# With BGP, kube_vip_interface only says where kube-vip puts the address.
apiserver_lb_floating_args: >-
  {{ [] if not apiserver_lb_floating else
     (['--interface=' ~ kube_vip_interface] if kube_vip_interface | default('', true) not in ['', 'lo'] and not apiserver_lb_speaks_bgp | bool else [])
     + ['--floating-vip=' ~ apiserver_lb_floating_vips | join(',')]
     + ([] if apiserver_lb_forward == 'auto' else ['--forward=' ~ apiserver_lb_forward])
     + (['--announce=bgp', '--bgp-asn=' ~ kube_vip_local_as | default(65000)]
        + (['--bgp-router-id=' ~ kube_vip_bgp_routerid] if kube_vip_bgp_routerid | default('', true) else [])
        + ['--bgp-peer=' ~ apiserver_lb_peer_flags | join(';')] if apiserver_lb_speaks_bgp | bool else []) }}
