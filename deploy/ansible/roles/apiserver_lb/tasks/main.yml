---
- name: Look at the node
  ansible.builtin.import_tasks: look.yml

- name: Remember what this run replaces
  ansible.builtin.set_fact:
    apiserver_lb_replaced: >-
      {{ apiserver_lb_paths | select('match', apiserver_lb_manifests ~ '/') | map('basename') | intersect(apiserver_lb_former) }}

- name: Refuse to replace anything unchecked
  ansible.builtin.assert:
    quiet: true
    that: apiserver_lb_live or apiserver_lb_replaced | length == 0 or (apiserver_lb_config ~ '/kubelet.conf') not in apiserver_lb_paths
    fail_msg: This node has joined the cluster, but kubelet's health port does not answer. Start kubelet first.

- name: Print the static pod
  ansible.builtin.command:
    argv: "{{ [apiserver_lb_bin ~ '/apiserver-lb', 'manifest', 'static-pod', '--image=' ~ apiserver_lb_image] + apiserver_lb_args }}"
  register: apiserver_lb_pod
  changed_when: false

- name: Keep the present static pod, to go back to
  when: apiserver_lb_manifest in apiserver_lb_paths
  ansible.builtin.slurp:
    src: "{{ apiserver_lb_manifest }}"
  register: apiserver_lb_before

- name: Switch the node over
  block:
    # Unlike a proxy, kube-vip cannot run beside us. The other control-plane nodes hold its address meanwhile.
    - name: Set kube-vip aside
      when: "'kube-vip.yml' in apiserver_lb_replaced"
      ansible.builtin.command:
        argv: [mv, "{{ apiserver_lb_manifests }}/kube-vip.yml", "{{ apiserver_lb_aside }}/"]
      changed_when: true

    - name: Write the static pod
      ansible.builtin.copy:
        content: "{{ apiserver_lb_pod.stdout }}\n"
        dest: "{{ apiserver_lb_manifest }}"
        mode: "0640"
      register: apiserver_lb_written

    - name: Wait for the agent to prove its own path
      when: apiserver_lb_live
      ansible.builtin.import_tasks: await.yml

    - name: Set the former proxy aside
      ansible.builtin.command:
        argv: [mv, "{{ apiserver_lb_manifests }}/{{ item }}", "{{ apiserver_lb_aside }}/"]
      loop: "{{ apiserver_lb_replaced | difference(['kube-vip.yml']) }}"
      changed_when: true

    - name: Check the node
      when: apiserver_lb_live
      ansible.builtin.import_tasks: check.yml

  rescue:
    - name: Remember what failed
      ansible.builtin.set_fact:
        apiserver_lb_failure: "{{ ansible_failed_task.name }}: {{ ansible_failed_result.stdout | default(ansible_failed_result.msg, true) }}"

    - name: Go back to the earlier static pod
      when: apiserver_lb_before.content is defined
      ansible.builtin.copy:
        content: "{{ apiserver_lb_before.content | b64decode }}"
        dest: "{{ apiserver_lb_manifest }}"
        mode: "0640"

    - name: Put back what this run set aside
      when: apiserver_lb_before.content is defined
      ansible.builtin.command:
        argv: [mv, "{{ apiserver_lb_aside }}/{{ item }}", "{{ apiserver_lb_manifests }}/"]
        removes: "{{ apiserver_lb_aside }}/{{ item }}"
      loop: "{{ apiserver_lb_replaced }}"

    - name: Go back to what ran before apiserver-lb
      when: apiserver_lb_before.content is not defined
      ansible.builtin.include_tasks: "{{ apiserver_lb_step }}"
      loop: [put_back.yml, cleanup.yml]
      loop_control:
        loop_var: apiserver_lb_step

    - name: Stop the rollout
      ansible.builtin.fail:
        msg: "This node is as it was before, because a check failed. {{ apiserver_lb_failure }}"
