# Replace the image with your own program's, and put an ingress with TLS in front of the service.
# The secret `waypost` holds WAYPOST_DB for waypost_app, and any other WAYPOST_… variables.
# The secret `waypost-owner` holds WAYPOST_DB for the schema's owner.
apiVersion: batch/v1
kind: Job
metadata:
  name: waypost-migrate
spec:
  ttlSecondsAfterFinished: 60
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      containers:
        - name: migrate
          image: waypost:0.1.0
          args: [migrate]
          envFrom: [secretRef: { name: waypost-owner }]
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: waypost-worker
spec:
  replicas: 2
  selector:
    matchLabels: { app: waypost, role: worker }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app: waypost, role: worker }
    spec:
      # Longer than --drain-timeout, or the kill would leave steps in doubt.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      containers:
        - name: worker
          image: waypost:0.1.0
          args: [worker, --listen, "0.0.0.0:7878", --drain-timeout, 25s]
          envFrom: [secretRef: { name: waypost }]
          ports: [{ name: http, containerPort: 7878 }]
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 3
          # It does not depend on the database, so an outage restarts nothing.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 12
          resources:
            requests: { cpu: 500m, memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: waypost-server
spec:
  replicas: 2
  selector:
    matchLabels: { app: waypost, role: server }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app: waypost, role: server }
    spec:
      terminationGracePeriodSeconds: 20
      automountServiceAccountToken: false
      containers:
        - name: server
          image: waypost:0.1.0
          args: [serve, --no-worker, --listen, "0.0.0.0:7878"]
          envFrom: [secretRef: { name: waypost }]
          ports: [{ name: http, containerPort: 7878 }]
          # The service needs a moment to stop sending requests here.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 250m, memory: 128Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata:
  name: waypost
spec:
  selector: { app: waypost, role: server }
  ports: [{ name: http, port: 80, targetPort: http }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: waypost
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: waypost }
