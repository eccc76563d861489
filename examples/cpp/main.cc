// A tour of tensorsession from C++. See ../README.md.
#include <grpcpp/grpcpp.h>

#include <cstdlib>
#include <cstring>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "tensorsession/v1/run_metadata.pb.h"
#include "tensorsession/v1/service.grpc.pb.h"

namespace ts = tensorsession::v1;
using Stub = ts::SessionService::Stub;

template <class Request, class Response>
Response Call(Stub& stub, grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
              const Request& request) {
  grpc::ClientContext context;
  const char* token = std::getenv("TENSORSESSION_TOKEN");
  if (token && *token) context.AddMetadata("authorization", std::string("Bearer ") + token);
  Response response;
  const grpc::Status status = (stub.*method)(&context, request, &response);
  if (!status.ok()) throw std::runtime_error(status.error_message());
  return response;
}

template <class Request>
Request In(const std::string& session_id) {
  Request request;
  request.set_session_id(session_id);
  return request;
}

// tensor_content is row-major and little-endian, as an array is on x86 and Arm.
ts::TensorProto Matrix(int rows, int columns, const std::vector<float>& values) {
  ts::TensorProto tensor;
  tensor.set_dtype(ts::DT_FLOAT);
  for (int size : {rows, columns}) tensor.mutable_tensor_shape()->add_dim()->set_size(size);
  tensor.set_tensor_content(values.data(), values.size() * sizeof(float));
  return tensor;
}

std::vector<float> Floats(const ts::TensorProto& tensor) {
  std::vector<float> values(tensor.tensor_content().size() / sizeof(float));
  std::memcpy(values.data(), tensor.tensor_content().data(), values.size() * sizeof(float));
  return values;
}

void AddNode(ts::GraphDef* graph, const char* name, const char* op, std::initializer_list<const char*> inputs = {}) {
  ts::NodeDef* node = graph->add_node();
  node->set_name(name);
  node->set_op(op);
  for (const char* input : inputs) node->add_input(input);
}

ts::TensorProto* Named(ts::NamedTensor* named, const char* name) {
  named->set_name(name);
  return named->mutable_tensor();
}

void Tour(Stub& stub) {
  // The server infers the types. If this program dies, the lease ends its session.
  ts::CreateSessionRequest create;
  AddNode(create.mutable_graph(), "x", "Placeholder");
  AddNode(create.mutable_graph(), "w", "Placeholder");
  AddNode(create.mutable_graph(), "y", "MatMul", {"x", "w"});
  create.mutable_lease()->set_seconds(60);
  const std::string id = Call(stub, &Stub::CreateSession, create).session_id();

  // Keep w on the server, and feed it by its handle.
  auto put = In<ts::PutTensorRequest>(id);
  *put.mutable_tensor() = Matrix(2, 2, {5, 6, 7, 8});
  const std::string handle = Call(stub, &Stub::PutTensor, put).handle();

  auto run = In<ts::RunRequest>(id);
  *Named(run.add_feeds(), "x") = Matrix(2, 2, {1, 2, 3, 4});
  Named(run.add_feeds(), "w")->set_handle(handle);
  run.add_fetches("y");
  run.set_trace(true);
  const ts::RunResponse result = Call(stub, &Stub::Run, run);
  const ts::TensorProto& y = result.outputs(0);
  const std::vector<float> values = Floats(y);
  std::cout << "y: [" << values[0] << " " << values[1] << " " << values[2] << " " << values[3] << "]\n";

  auto remove = In<ts::DeleteSessionTensorRequest>(id);
  remove.set_handle(handle);
  Call(stub, &Stub::DeleteSessionTensor, remove);

  ts::RunMetadata trace;
  if (!trace.ParseFromString(result.metadata())) throw std::runtime_error("the metadata does not parse");
  for (const auto& node : trace.step_stats().dev_stats(0).node_stats()) {
    std::cout << "ran: " << node.timeline_label() << "\n";
  }

  auto make = In<ts::TensorArrayCreateRequest>(id);
  make.set_dtype(y.dtype());
  make.set_size(1);
  const std::string steps = Call(stub, &Stub::TensorArrayCreate, make).tensor_array();
  auto write = In<ts::TensorArrayWriteRequest>(id);
  write.set_tensor_array(steps);
  write.set_index(0);
  *write.mutable_value() = y;
  Call(stub, &Stub::TensorArrayWrite, write);
  auto close = In<ts::TensorArrayCloseRequest>(id);
  close.set_tensor_array(steps);
  Call(stub, &Stub::TensorArrayClose, close);
  const auto stats = Call(stub, &Stub::GetStats, In<ts::GetStatsRequest>(id));
  std::cout << "bytes left: " << stats.session().held_bytes() << "\n";
  Call(stub, &Stub::CloseSession, In<ts::CloseSessionRequest>(id));

  // Shared maps need no session. With no key in the item, the server chooses one.
  ts::MapPutRequest stage;
  *Named(stage.mutable_item()->add_fields(), "y") = y;
  for (const char* name : {"results", "scratch"}) {
    stage.mutable_map()->set_shared_name(name);
    Call(stub, &Stub::MapPut, stage);
  }
  ts::MapClearRequest clear;
  clear.mutable_map()->set_shared_name("scratch");
  std::cout << "items cleared: " << Call(stub, &Stub::MapClear, clear).dropped_items() << "\n";
}

int main(int argc, char** argv) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);  // or a tensor of over 4 MiB could not be fetched
  const auto channel =
      grpc::CreateCustomChannel(argc > 1 ? argv[1] : "localhost:8470", grpc::InsecureChannelCredentials(), arguments);
  try {
    Tour(*ts::SessionService::NewStub(channel));
  } catch (const std::runtime_error& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
