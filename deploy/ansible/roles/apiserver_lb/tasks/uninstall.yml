---
- name: Keep the static pod, to go back to
  when: apiserver_lb_manifest in apiserver_lb_paths
  ansible.builtin.slurp:
    src: "{{ apiserver_lb_manifest }}"
  register: apiserver_lb_before

- name: Go back to what ran before apiserver-lb
  block:
    - name: Put it back
      ansible.builtin.import_tasks: put_back.yml

    # kubespray has not kept its list of backends up to date meanwhile.
    - name: Call the API through it
      when: apiserver_lb_has_successor | bool
      ansible.builtin.import_tasks: call.yml

  rescue:
    - name: Write the static pod again
      when: apiserver_lb_before.content is defined
      ansible.builtin.copy:
        content: "{{ apiserver_lb_before.content | b64decode }}"
        dest: "{{ apiserver_lb_manifest }}"
        mode: "0640"

    - name: Set the former proxy aside again
      when: apiserver_lb_before.content is defined
      ansible.builtin.command:
        argv: [mv, "{{ apiserver_lb_manifests }}/{{ item }}", "{{ apiserver_lb_aside }}/"]
        removes: "{{ apiserver_lb_manifests }}/{{ item }}"
      loop: "{{ apiserver_lb_former }}"

    - name: Stop
      ansible.builtin.fail:
        msg: The former proxy does not reach the API, so this node keeps apiserver-lb. Check that proxy's backends.

- name: Take eBPF out of the path
  ansible.builtin.import_tasks: cleanup.yml

- name: Remove the programs and what is still set aside
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: ["{{ apiserver_lb_bin }}/apiserver-lb", "{{ apiserver_lb_lbctl }}", "{{ apiserver_lb_aside }}"]
