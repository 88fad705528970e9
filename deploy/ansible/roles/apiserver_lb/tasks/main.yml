---
# Switches one node over, or leaves it as it was. may_install.yml and prepare.yml have run before.
- name: Work out whether the agent changes, and whether it can be checked
  vars:
    # A run that was cut off may have written a unit and not restarted it.
    apiserver_lb_is_stale: "{{ apiserver_lb_seen.agent.uptime_seconds | default(0) > apiserver_lb_node.unit_age | default(1e9) + 2 }}"
  ansible.builtin.set_fact:
    apiserver_lb_lbctl: "{{ apiserver_lb_release }}/lbctl"
    apiserver_lb_differs: >-
      {{ apiserver_lb_node[apiserver_lb_future_form] | trim != apiserver_lb_future_text | trim or apiserver_lb_is_stale | bool
         or apiserver_lb_node['systemd' if apiserver_lb_future_form == 'static-pod' else 'static-pod'] | length > 0 }}
    apiserver_lb_live: "{{ apiserver_lb_node.kubelet_runs and apiserver_lb_node.kubelet_server | length > 0 and not ansible_check_mode }}"

- name: Switch the node over
  vars:
    # A cluster that is down must not keep kubespray from mending it.
    apiserver_lb_checks: >-
      {{ apiserver_lb_live and (apiserver_lb_differs or apiserver_lb_replaced | length > 0 or not apiserver_lb_kubespray_follows | bool) }}
  block:
    - name: Write the BGP passwords
      when: apiserver_lb_peers | selectattr('password') | list | length > 0
      ansible.builtin.include_tasks: passwords.yml

    # Unlike a proxy, kube-vip cannot run beside us. The other control-plane nodes hold its address meanwhile.
    - name: Set kube-vip aside
      when: "'kube-vip.yml' in apiserver_lb_replaced"
      ansible.builtin.command:
        argv: [mv, "{{ apiserver_lb_manifests }}/kube-vip.yml", "{{ apiserver_lb_aside }}/"]
        removes: "{{ apiserver_lb_manifests }}/kube-vip.yml"

    - name: Start the agent
      vars:
        apiserver_lb_start_form: "{{ apiserver_lb_future_form }}"
        apiserver_lb_start_text: "{{ apiserver_lb_future_text }}"
      ansible.builtin.import_tasks: start.yml

    # A worker that has yet to join may do so through the unit.
    - name: Wait for the agent to prove its own path
      when: >-
        apiserver_lb_checks | bool or (apiserver_lb_cluster_answers and apiserver_lb_future_form == 'systemd'
        and not apiserver_lb_is_control_plane | bool and not ansible_check_mode)
      ansible.builtin.import_tasks: await.yml

    - name: Set the former proxy aside
      ansible.builtin.command:
        argv: [mv, "{{ apiserver_lb_manifests }}/{{ item }}", "{{ apiserver_lb_aside }}/"]
        removes: "{{ apiserver_lb_manifests }}/{{ item }}"
      loop: "{{ apiserver_lb_replaced | difference(['kube-vip.yml']) }}"

    - name: Check the node
      when: apiserver_lb_checks | bool
      ansible.builtin.import_tasks: check.yml

  rescue:
    - name: Remember what failed
      ansible.builtin.set_fact:
        apiserver_lb_failure: >-
          {{ ansible_failed_task.name }}: {{ ansible_failed_result.stdout | default(ansible_failed_result.msg, true) | default('') }}

    - name: Go back
      when: not ansible_check_mode
      ansible.builtin.include_tasks: roll_back.yml

    - name: Stop the rollout
      ansible.builtin.fail:
        msg: "This node is as it was before, because a check failed. {{ apiserver_lb_failure }}"

- name: Forget the former BGP passwords
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: "{{ apiserver_lb_password_backups }}"
  diff: false

- name: Link the programs
  ansible.builtin.file:
    src: "{{ apiserver_lb_release }}/{{ item }}"
    dest: "{{ apiserver_lb_bin }}/{{ item }}"
    state: link
    force: true
    follow: false
  loop: [apiserver-lb, lbctl]

- name: Remove the programs of other releases
  ansible.builtin.command:
    argv: [find, "{{ apiserver_lb_releases }}", -mindepth, "1", "!", -path, "{{ apiserver_lb_release }}*", -print, -delete]
  register: apiserver_lb_pruned
  changed_when: apiserver_lb_pruned.stdout | length > 0
