---
# Brings what a node will need, and has the agent check its flags. Nothing that runs is touched.
- name: Name the release by its checksum
  ansible.builtin.stat:
    path: "{{ lookup('ansible.builtin.first_found', apiserver_lb_tarball) }}"
    follow: true
    get_mime: false
    get_attributes: false
  delegate_to: localhost
  become: false
  vars:
    ansible_become: false
  register: apiserver_lb_sum

- name: Make a passing directory, as this is only a check
  when: ansible_check_mode
  ansible.builtin.tempfile:
    path: "~"
    state: directory
  register: apiserver_lb_scratch
  changed_when: false
  check_mode: false

- name: Print the unit or the static pod
  vars:
    apiserver_lb_home: "{{ apiserver_lb_releases }}/{{ apiserver_lb_sum.stat.checksum[:12] }}"
    apiserver_lb_unpacked: "{{ apiserver_lb_scratch.path | default(apiserver_lb_home) }}"
  block:
    - name: Make the directories
      ansible.builtin.file:
        path: "{{ item }}"
        state: directory
        mode: u+rwx
      loop: ["{{ apiserver_lb_home }}", "{{ apiserver_lb_manifests }}", "{{ apiserver_lb_aside }}"]

    - name: Put lbctl and apiserver-lb on the node
      ansible.builtin.unarchive:
        src: "{{ apiserver_lb_tarball }}"
        dest: "{{ apiserver_lb_unpacked }}"
        include: [apiserver-lb, lbctl]
      register: apiserver_lb_programs
      changed_when: apiserver_lb_programs is changed and not ansible_check_mode
      check_mode: false
      diff: false

    - name: Run apiserver-lb manifest
      ansible.builtin.command:
        argv: "{{ [apiserver_lb_unpacked ~ '/apiserver-lb', 'manifest', apiserver_lb_future_form, '--image=' ~ apiserver_lb_image] + apiserver_lb_args }}"
      register: apiserver_lb_printed
      changed_when: false
      check_mode: false

    - name: Remember what it printed
      ansible.builtin.set_fact:
        apiserver_lb_release: "{{ apiserver_lb_home }}"
        apiserver_lb_future_text: "{{ apiserver_lb_printed.stdout | replace(apiserver_lb_unpacked, apiserver_lb_home) }}\n"

  always:
    - name: Remove the passing directory
      when: ansible_check_mode
      ansible.builtin.file:
        path: "{{ apiserver_lb_scratch.path }}"
        state: absent
      changed_when: false
      check_mode: false
      diff: false

- name: Bring the image
  when: apiserver_lb_future_form == 'static-pod'
  ansible.builtin.import_tasks: image.yml
