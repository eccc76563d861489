// A tour of tensorsession from Go. See ../README.md.
package main

//go:generate sh -c "protoc -I../../protos --go_out=paths=source_relative:. --go-grpc_out=paths=source_relative:. ../../protos/tensorsession/v1/*.proto"

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "example/tensorsession/v1"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func matrix(rows, columns int64, values ...float32) *pb.TensorProto {
	shape := &pb.TensorShapeProto{Dim: []*pb.TensorShapeProto_Dim{{Size: rows}, {Size: columns}}}
	return &pb.TensorProto{Dtype: pb.DataType_DT_FLOAT, TensorShape: shape, FloatVal: values}
}

func floats(tensor *pb.TensorProto) ([]float32, error) {
	values := make([]float32, len(tensor.TensorContent)/4)
	return values, binary.Read(bytes.NewReader(tensor.TensorContent), binary.LittleEndian, values)
}

func main() {
	log.SetFlags(0)
	target := "localhost:8470"
	if len(os.Args) > 1 {
		target = os.Args[1]
	}
	// From gRPC 1.63 on, this is also spelled grpc.NewClient with insecure.NewCredentials.
	connection := must(grpc.Dial(target, grpc.WithInsecure()))
	defer connection.Close()
	client := pb.NewSessionServiceClient(connection)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if token := os.Getenv("TENSORSESSION_TOKEN"); token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token)
	}

	// The server infers the types. If this program dies, the lease ends its session.
	graph := &pb.GraphDef{Node: []*pb.NodeDef{
		{Name: "x", Op: "Placeholder"},
		{Name: "w", Op: "Placeholder"},
		{Name: "y", Op: "MatMul", Input: []string{"x", "w"}},
	}}
	id := must(client.CreateSession(ctx, &pb.CreateSessionRequest{Graph: graph, Lease: durationpb.New(time.Minute)})).SessionId

	// Keep w on the server, and feed it by its handle.
	handle := must(client.PutTensor(ctx, &pb.PutTensorRequest{SessionId: id, Tensor: matrix(2, 2, 5, 6, 7, 8)})).Handle
	result := must(client.Run(ctx, &pb.RunRequest{
		SessionId: id,
		Feeds: []*pb.NamedTensor{
			{Name: "x", Tensor: matrix(2, 2, 1, 2, 3, 4)},
			{Name: "w", Tensor: &pb.TensorProto{Elsewhere: &pb.TensorProto_Handle{Handle: handle}}},
		},
		Fetches: []string{"y"},
		Trace:   true,
	}))
	y := result.Outputs[0]
	fmt.Println("y:", must(floats(y)))
	must(client.DeleteSessionTensor(ctx, &pb.DeleteSessionTensorRequest{SessionId: id, Handle: handle}))

	var trace pb.RunMetadata
	if err := proto.Unmarshal(result.Metadata, &trace); err != nil {
		log.Fatal(err)
	}
	for _, node := range trace.StepStats.DevStats[0].NodeStats {
		fmt.Println("ran:", node.TimelineLabel)
	}

	steps := must(client.TensorArrayCreate(ctx, &pb.TensorArrayCreateRequest{SessionId: id, Dtype: y.Dtype, Size: 1})).TensorArray
	must(client.TensorArrayWrite(ctx, &pb.TensorArrayWriteRequest{SessionId: id, TensorArray: steps, Index: 0, Value: y}))
	must(client.TensorArrayClose(ctx, &pb.TensorArrayCloseRequest{SessionId: id, TensorArray: steps}))
	fmt.Println("bytes left:", must(client.GetStats(ctx, &pb.GetStatsRequest{SessionId: id})).Session.HeldBytes)
	must(client.CloseSession(ctx, &pb.CloseSessionRequest{SessionId: id}))

	// Shared maps need no session. With no key in the item, the server chooses one.
	item := &pb.MapItem{Fields: []*pb.NamedTensor{{Name: "y", Tensor: y}}}
	for _, name := range []string{"results", "scratch"} {
		must(client.MapPut(ctx, &pb.MapPutRequest{Map: &pb.MapRef{SharedName: name}, Item: item}))
	}
	cleared := must(client.MapClear(ctx, &pb.MapClearRequest{Map: &pb.MapRef{SharedName: "scratch"}}))
	fmt.Println("items cleared:", cleared.DroppedItems)
}
