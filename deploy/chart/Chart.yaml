apiVersion: v2
name: apiserver-lb
description: A node-local load balancer for the Kubernetes apiserver
version: 0.2.0
appVersion: 0.2.0
