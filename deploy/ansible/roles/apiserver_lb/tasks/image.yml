---
- name: Load the image from an archive
  when: apiserver_lb_image_archive | length > 0
  block:
    - name: Copy the archive
      ansible.builtin.copy:
        src: "{{ apiserver_lb_image_archive }}"
        dest: "{{ apiserver_lb_aside }}/image.tar"
        mode: "0600"
      register: apiserver_lb_archive
      diff: false

    - name: Import it
      when: not ansible_check_mode
      ansible.builtin.command:
        argv: [ctr, --namespace, k8s.io, images, import, "{{ apiserver_lb_aside }}/image.tar"]
      environment:
        PATH: "{{ apiserver_lb_bin }}:/usr/bin:/bin"
      changed_when: apiserver_lb_archive is changed

# Before kubespray has run there is no crictl, and kubelet pulls the image when it starts.
- name: Pull the image
  when: apiserver_lb_image_archive | length == 0
  ansible.builtin.command:
    argv: ["{{ apiserver_lb_bin }}/crictl", pull, "{{ apiserver_lb_image }}"]
    removes: "{{ apiserver_lb_bin }}/crictl"
  changed_when: false
