---
# may_uninstall.yml has run before.
- name: Go back to what ran before apiserver-lb
  block:
    - name: Put it back
      ansible.builtin.import_tasks: put_back.yml

    # kubespray has not kept its list of backends up to date meanwhile.
    - name: Call the API through it
      when: apiserver_lb_listeners is not skipped
      vars:
        apiserver_lb_called_port: "{{ apiserver_lb_port }}"
      ansible.builtin.import_tasks: call.yml

    - name: Check that the floating VIP is served without this agent
      when: apiserver_lb_handed_over | length > 0 and apiserver_lb_node.kubelet_runs and not ansible_check_mode
      block:
        - name: Take eBPF out of its path
          ansible.builtin.import_tasks: cleanup.yml

        - name: Call the API at the floating VIP
          ansible.builtin.uri:
            url: https://{{ item }}/readyz
            validate_certs: false
            use_proxy: false
            timeout: 2
            status_code: [200, 401, 403]
          loop: "{{ apiserver_lb_handed_over }}"
          register: apiserver_lb_answer
          retries: "{{ apiserver_lb_retries }}"
          delay: 2
          until: apiserver_lb_answer is succeeded

  rescue:
    - name: Keep apiserver-lb
      when: apiserver_lb_present_form | length > 0 and not ansible_check_mode
      ansible.builtin.include_tasks: keep.yml

    - name: Stop
      ansible.builtin.fail:
        msg: >-
          The former proxy or kube-vip does not reach the API, so this node keeps apiserver-lb. revert.yml has kubespray
          write it afresh, and install.yml fills Calico's ConfigMap again.

- name: Remove the rest
  ansible.builtin.import_tasks: remove.yml
