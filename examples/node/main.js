// A tour of tensorsession from Node. See ../README.md.
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const definitions = protoLoader.loadSync(["tensorsession/v1/service.proto", "tensorsession/v1/run_metadata.proto"], {
  includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))],
  longs: String, // keys and epochs need all 64 bits
  defaults: true,
});
const { SessionService } = grpc.loadPackageDefinition(definitions).tensorsession.v1;
const client = new SessionService(process.argv[2] ?? "localhost:8470", grpc.credentials.createInsecure());
const headers = new grpc.Metadata();
if (process.env.TENSORSESSION_TOKEN) headers.set("authorization", `Bearer ${process.env.TENSORSESSION_TOKEN}`);
const call = (method, request) => promisify(client[method]).call(client, request, headers);

const matrix = (rows, columns, floatVal) => ({
  dtype: "DT_FLOAT",
  tensorShape: { dim: [{ size: rows }, { size: columns }] },
  floatVal,
});
const floats = ({ tensorContent }) =>
  Array.from({ length: tensorContent.length / 4 }, (_, index) => tensorContent.readFloatLE(4 * index));

async function main() {
  // The server infers the types. If this program dies, the lease ends its session.
  const node = [
    { name: "x", op: "Placeholder" },
    { name: "w", op: "Placeholder" },
    { name: "y", op: "MatMul", input: ["x", "w"] },
  ];
  const { sessionId } = await call("CreateSession", { graph: { node }, lease: { seconds: 60 } });

  // Keep w on the server, and feed it by its handle.
  const { handle } = await call("PutTensor", { sessionId, tensor: matrix(2, 2, [5, 6, 7, 8]) });
  const feeds = [
    { name: "x", tensor: matrix(2, 2, [1, 2, 3, 4]) },
    { name: "w", tensor: { handle } },
  ];
  const { outputs, metadata } = await call("Run", { sessionId, feeds, fetches: ["y"], trace: true });
  const [y] = outputs;
  console.log(`y: [${floats(y).join(" ")}]`);
  await call("DeleteSessionTensor", { sessionId, handle });

  const trace = definitions["tensorsession.v1.RunMetadata"].deserialize(metadata);
  for (const { timelineLabel } of trace.stepStats.devStats[0].nodeStats) console.log("ran:", timelineLabel);

  const { tensorArray } = await call("TensorArrayCreate", { sessionId, dtype: y.dtype, size: 1 });
  await call("TensorArrayWrite", { sessionId, tensorArray, index: 0, value: y });
  await call("TensorArrayClose", { sessionId, tensorArray });
  console.log("bytes left:", (await call("GetStats", { sessionId })).session.heldBytes);
  await call("CloseSession", { sessionId });

  // Shared maps need no session. With no key in the item, the server chooses one.
  for (const sharedName of ["results", "scratch"]) {
    await call("MapPut", { map: { sharedName }, item: { fields: [{ name: "y", tensor: y }] } });
  }
  const { droppedItems } = await call("MapClear", { map: { sharedName: "scratch" } });
  console.log("items cleared:", droppedItems);
}

try {
  await main();
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
