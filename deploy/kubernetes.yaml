# One server on eight GPUs. docs/deployment.md explains this file.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lockstep
spec:
  serviceName: lockstep
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: lockstep}
  template:
    metadata:
      labels:
        app: lockstep
        # The inference gateway then reads the metrics under SGLang's names.
        inference.networking.k8s.io/engine-type: sglang
    spec:
      # A drain has no time limit of its own, so allow for the longest answer.
      terminationGracePeriodSeconds: 300
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: server
          image: registry.example.com/lockstep:latest
          args:
            - --model-path=Qwen/Qwen3-30B-A3B
            - --tp-size=8
            - --dp-size=2
            - --enable-dp-attention
            - --ep-size=8
            - --reasoning-parser=qwen3
            - --config=/etc/lockstep/keys.yaml
          ports:
            - {name: http, containerPort: 30000}
          resources:
            limits: {nvidia.com/gpu: 8}
          # The first start downloads the weights and builds kernels. This allows it an hour.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # This outlasts --watchdog-timeout, so that the server first names the rank at fault.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 12
          # After SIGTERM new calls get a 503, so the Service must first stop sending them.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: home, mountPath: /home/lockstep}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: keys, mountPath: /etc/lockstep, readOnly: true}
      volumes:
        # NCCL needs more than the 64 MiB that a container gets by default.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
        - name: keys
          secret: {secretName: lockstep-keys}
  volumeClaimTemplates:
    - metadata:
        name: home
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep
spec:
  selector: {app: lockstep}
  ports:
    - {name: http, port: 30000, targetPort: http}
