apiVersion: v2
name: apiserver-lb
description: A node-local load balancer for the Kubernetes apiserver
version: 0.1.0
appVersion: 0.1.0
