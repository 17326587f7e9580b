# An address for clients that outlives any one release. To move its traffic to the release `green`:
#   kubectl patch service llm -p '{"spec": {"selector": {"app.kubernetes.io/instance": "green"}}}'
apiVersion: v1
kind: Service
metadata:
  name: llm
spec:
  selector:
    app.kubernetes.io/name: baton
    app.kubernetes.io/component: router
    app.kubernetes.io/instance: blue
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
