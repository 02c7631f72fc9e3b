# The agent, in the namespace and with the account of access.yaml. Set its image, and write your queues here.
apiVersion: v1
kind: ConfigMap
metadata:
  name: task-agent-queues
  namespace: task-agent
data:
  default.conf: |
    # To serve the ClearML queue of this name, add: source = clearml
    backend = kubernetes
    slots = 20
    kubernetes.image = "python:3.12-slim"
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: task-agent
  namespace: task-agent
spec:
  replicas: 1
  serviceName: task-agent
  selector:
    matchLabels:
      app.kubernetes.io/name: task-agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: task-agent
    spec:
      serviceAccountName: task-agent
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # otherwise each start would open the private files to the group
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: agent
          image: registry.example.org/task-agent:latest
          envFrom:
            # CLEARML_API_HOST, CLEARML_API_ACCESS_KEY, CLEARML_API_SECRET_KEY, CLEARML_AGENT_GIT_PASS and the like
            - secretRef:
                name: task-agent
                optional: true
          resources:
            requests:
              cpu: 250m
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: state
              mountPath: /state
            - name: queues
              mountPath: /etc/task-agent/queues.d
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: queues
          configMap:
            name: task-agent-queues
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    # The database, logs, git mirrors and the files that tasks wrote. It must be block storage, not NFS.
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
