# Push the image to your registry and name it below. Then:
#   kubectl create secret generic tensorsession --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f docker/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: tensorsession
spec:
  selector:
    app.kubernetes.io/name: tensorsession
  ports:
    - name: grpc
      port: 8470
      targetPort: grpc
    - name: direct
      port: 8480
      targetPort: direct
    - name: http
      port: 8471
      targetPort: http
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tensorsession
spec:
  # A session lives in one server, so replicas behind one Service would not share it.
  replicas: 1
  serviceName: tensorsession
  selector:
    matchLabels:
      app.kubernetes.io/name: tensorsession
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tensorsession
    spec:
      automountServiceAccountToken: false
      # Or the Service would add TENSORSESSION_* variables, the prefix of the server's own settings.
      enableServiceLinks: false
      # Time to drain, and then to write the last snapshot.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: tensorsession:0.1.0
          env:
            - name: TENSORSESSION_TOKEN_FILE
              value: /etc/tensorsession/token
            - name: TENSORSESSION_CREATE_TOKEN_FILE
              value: "0"
            - name: TENSORSESSION_METRICS_LISTEN
              value: 0.0.0.0:8471
            - name: TENSORSESSION_LOG_FORMAT
              value: json
          ports:
            - name: grpc
              containerPort: 8470
            - name: direct
              containerPort: 8480
            - name: http
              containerPort: 8471
          # With TLS, make these two tcpSocket probes: the kubelet's gRPC probe speaks only plain text.
          startupProbe:
            grpc:
              port: 8470
            periodSeconds: 2
            failureThreshold: 300 # a large snapshot takes a while to load
          readinessProbe:
            grpc:
              port: 8470
            periodSeconds: 5
            timeoutSeconds: 3
          # With TLS, add `scheme: HTTPS`.
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          resources:
            requests:
              cpu: "1"
              memory: 4Gi
            limits:
              memory: 4Gi # the server keeps its tensors within 70% of this
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
            - name: token
              mountPath: /etc/tensorsession
              readOnly: true
      volumes:
        - name: token
          secret:
            secretName: tensorsession
            defaultMode: 0440
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
