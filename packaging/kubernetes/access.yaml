# All that the agent needs in the namespace where its tasks run. Tasks' pods do not use this account.
apiVersion: v1
kind: Namespace
metadata:
  name: task-agent
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: task-agent
  namespace: task-agent
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: task-agent
  namespace: task-agent
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, list, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # Code goes in, and logs and files come out. A WebSocket counts as `get`, and in newer releases also as `create`.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # Each Secret is owned by its Job and deleted with it. The agent never reads one.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # Some reasons for waiting, such as a full quota or a missing volume, are told only in events.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: task-agent
  namespace: task-agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: task-agent
subjects:
  - kind: ServiceAccount
    name: task-agent
    namespace: task-agent
