# `gpu-trace watch` on every GPU node. UNTESTED: it has never been applied to a cluster. See docs/cluster.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-trace
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpu-trace
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpu-trace
    spec:
      # It must see every process of the node.
      hostPID: true
      # Dumps are then named after the node, and not after the pod.
      hostNetwork: true
      automountServiceAccountToken: false
      # Use the label that marks your GPU nodes.
      nodeSelector:
        feature.node.kubernetes.io/amd-gpu: "true"
      tolerations:
        - key: amd.com/gpu
          operator: Exists
      containers:
        - name: watch
          # No image is published. Build one from the Containerfile beside this file.
          image: registry.example.com/gpu-trace:latest
          command: ["gpu-trace"]
          args: ["watch", "--stall", "60s", "--json", "--dir", "/var/lib/gpu-trace", "--metrics", "$(NODE_IP):9464"]
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          ports:
            - name: metrics
              containerPort: 9464
          securityContext:
            # For eBPF, other pods' memory, /dev/kfd and the kernel log.
            privileged: true
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
          volumeMounts:
            - name: dumps
              mountPath: /var/lib/gpu-trace
            # The names of these links give each container's pod.
            - name: container-names
              mountPath: /var/log/containers
              readOnly: true
      volumes:
        - name: dumps
          hostPath:
            path: /var/lib/gpu-trace
            type: DirectoryOrCreate
        - name: container-names
          hostPath:
            path: /var/log/containers
