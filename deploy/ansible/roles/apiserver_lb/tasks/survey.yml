---
# Finds out what a node and its cluster have now. It changes nothing.
- name: Look at the operating system
  ansible.builtin.import_tasks: bootstrap.yml

- name: Check that kubespray has bootstrapped the node
  ansible.builtin.assert:
    quiet: true
    that: apiserver_lb_lacks | length == 0
    fail_msg: "This node lacks {{ apiserver_lb_lacks | join(' and ') }}. Use our cluster.yml, or run kubespray's playbooks/facts.yml first."

- name: Look at the node
  ansible.builtin.command:
    argv: [sh, -s, "{{ apiserver_lb_bin }}", "{{ apiserver_lb_config }}", "{{ apiserver_lb_manifests }}", "{{ apiserver_lb_aside }}",
           "{{ apiserver_lb_files.systemd }}"]
    stdin: "{{ lookup('ansible.builtin.file', 'survey.sh') }}"
  register: apiserver_lb_surveyed
  changed_when: false
  check_mode: false

# It is no failure if there is no cluster yet.
- name: Ask the cluster where kube-proxy and Calico are pointed  # noqa: run-once[task]
  ansible.builtin.command: >-
    {{ apiserver_lb_kubectl }} --request-timeout=20s --namespace kube-system
    get configmap kube-proxy kubernetes-services-endpoint --ignore-not-found --output json
  delegate_to: "{{ groups['kube_control_plane'][0] }}"
  run_once: true
  register: apiserver_lb_maps
  changed_when: false
  failed_when: false
  ignore_unreachable: true
  check_mode: false

- name: Read the findings
  vars:
    apiserver_lb_findings: "{{ apiserver_lb_surveyed.stdout | from_yaml }}"
  ansible.builtin.set_fact:
    apiserver_lb_node: "{{ apiserver_lb_findings }}"
    apiserver_lb_seen: "{{ apiserver_lb_findings.status | default('{}', true) | from_json }}"
    apiserver_lb_lbctl: "{{ apiserver_lb_findings.lbctl }}"
    apiserver_lb_cluster_answers: "{{ apiserver_lb_maps.rc | default(1) == 0 }}"

- name: Work out what is served, and to whom
  ansible.builtin.set_fact:
    apiserver_lb_present_vips: "{{ apiserver_lb_find_present_vips }}"
    apiserver_lb_clients: "{{ apiserver_lb_find_clients }}"
