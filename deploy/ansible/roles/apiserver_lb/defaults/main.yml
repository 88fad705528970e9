---
# The release tarball, on the machine that runs Ansible. Required.
apiserver_lb_tarball: ""
apiserver_lb_image: localhost/apiserver-lb:0.1.0
# An OCI archive of that image, on the machine that runs Ansible. Without one the image is pulled.
apiserver_lb_image_archive: ""
# Any other flags of `apiserver-lb run`.
apiserver_lb_extra_args: []
# Seconds that each check may take.
apiserver_lb_timeout: 120
# Lets uninstall.yml take the VIP from a worker that has no former proxy to go back to.
apiserver_lb_clients_moved: false
