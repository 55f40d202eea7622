#include "tools/trace/trace.h"

#include <fstream>
#include <random>

#include "emulator/scratch_folder.h"
#include "runtime/error.h"
#include "runtime/format.h"
#include "tests/catch.h"
#include "tests/tools/command.h"

namespace laneway {
namespace {

using namespace std::string_literals;

class TraceFile {
 public:
  explicit TraceFile(const std::string& content) { std::ofstream(path(), std::ios::binary) << content; }
  std::string path() const { return folder_.path() / "trace"; }

 private:
  ScratchFolder folder_;
};

std::string npy(std::string_view dtype, std::string_view order, std::string_view shape, const std::string& data) {
  const std::string header =
      formatted("{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}   \n", dtype, order, shape);
  return "\x93NUMPY\x01\x00"s + static_cast<char>(header.size()) + '\0' + header + data;
}

template <class Number>
std::string bytesOf(std::vector<Number> numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(Number)};
}

}  // namespace

TEST_CASE("a trace reads the same however it was saved") {
  const std::string content = GENERATE(values<std::string>({
      "5,1,7\n2,-1,30\n",
      "\uFEFF5;1;7;\r\n\r\n;;;\r\n2;-1;30;",
      "5\t1\t7\r2\t-9\t30",
      "\xFF\xFE"
      "5\0,\0"
      "1\0,\0"
      "7\0\n\0"
      "2\0,\0-\0"
      "1\0,\0"
      "3\0"
      "0\0"s,
      "\"5\", \"1\", \"7\"\n\"2\", \"-1\", \"30\"\n",
      "# laneway routing trace, version 1\n5 1  7\n# next layer\n 2 -1 30\n",
      "# a b c\n5.0e+00 1.0e+00 7.0e+00\n2.0e+00 -1.0e+00 3.0e+01\n",
      "Routing of layer 3\n\ne0,e1,e2\n5,1,7\n2,-1,30\n",
      "0,1,2\n5,1,7\n2,-1,30\n",
      "Routing\n,0,1,2\n0,5,1,7\n1,2,-1,30\n",
      "layer,token_id,e0,e1,e2,weight\n3,900,5,1,7,0.5\n3,901,2,-1,30,0.25\n",
      "word,Expert 1,expert_weight,Expert 2,Expert 3\n\"a,\"\"b\",5,0.5,1,7\n[,2,0.1,-1,30\n",
      "token,topk_idx\n0,\"[5, 1, 7]\"\n1,\"[2, -1, 30]\"\n",
      "[[ 5  1  7]\n [ 2 -1 30]]\n",
      "[\n  [5, 1, 7],\n  [2, -1, 30]\n]\n",
      "[[5, 1, 7], [2, -1, 30]]",
      "text,expert0,expert1,expert2\n```,5,1,7\nb,2,-1,30\n",
      "expert0,expert1,expert2,text\n5,1,7,\"\n\"\n2,-1,30,b\n",
      "```csv\n5,1,7\n2,-1,30\n```\n",
      "token,topk_idx\n0,[5, 1, 7]\n1,[2, -1, 30]\n",
      "expert0 expert1 expert2 text\n5 1 7 a\n2 -1 30 \"b,c\"\n",
      "token topk_idx\n0 [5,1,7]\n1 [2, -1, 30]\n",
      "token|topk_idx\n0|\"[5, 1, 7]\"\n1|\"[2, -1, 30]\"\n",
      "topk_ids|weights\n[5, 1, 7]|[0.5, 0.3, 0.2]\n[2, -1, 30]|[0.5, 0, 0.5]\n",
      "weights topk_ids\n[0.5, 0.3, 0.2] [ 5  1  7]\n[0.5, 0, 0.5] [ 2 -1 30]\n",
      "text topk_ids\n[ \"[5, 1, 7]\"\n] \"[2, -1, 30]\"\n",
      "text expert0 expert1 expert2\n\"\" 5 1 7\nb 2 -1 30\n",
      "topk_ids|text\n[5 1 7]|a\n[2 -1 30]|,\n",
      "# laneway routing trace, version 1\nexpert0 expert1 expert2 text\n5 1 7 \"\n2 -1 30 \",\n",
      "# laneway routing trace, version 1\nRun 4\nLayer 3\n5,1,7\n2,-1,30\n",
      "text,e0_expert,e1_expert,e2_expert\n#,5,1,7\n# a comment\n##ing,2,-1,30\n",
      "text,expert0,expert1,expert2\n\"\n\n\",5,1,7\nb,2,-1,30\n",
      "token,e0,e1,e2\n0,5,1,7\n#1,9,9,9\n2,2,-1,30\n",
      "top_k,expert0,expert1,expert2\n3,5,1,7\n3,2,-1,30\n",
      R"({"model": "m", "top_k": 3}
{"token_idx": 0, "topk_ids": [5, 1, 7], "topk_weights": [0.5, 0.3, 0.2]}
{"token_idx": 1, "topk_ids": [2, -1, 30], "topk_weights": [0.5, 0, 0.5]}
)",
      R"({"top_k": 3, "num_experts": 32, "topk_ids": [[[5, 1, 7]], [[2, -1, 30]]]})",
      R"([{"layer": 1, "e0": 5, "e1": 1, "e2": 7}, {"layer": 1, "e0": 2, "e1": -1, "e2": 30}])",
      npy("<i8", "False", "(2, 3)", bytesOf<int64_t>({5, 1, 7, 2, -1, 30})),
      npy("<f4", "False", "(1, 2, 3)", bytesOf<float>({5, 1, 7, 2, -1, 30})),
      npy("|i1", "True", "(2, 3)", bytesOf<int8_t>({5, 2, 1, -1, 7, 30})),
      npy(">i2", "False", "(2, 3)", "\0\5\0\1\0\7\0\2\xFF\xFF\0\x1E"s),
  }));
  INFO(content);
  const Trace trace = readTrace(TraceFile(content).path());
  CHECK(trace.topk == 3);
  CHECK(trace.ids == std::vector<int64_t>{5, 1, 7, 2, -1, 30});
}

TEST_CASE("a trace that cannot be read is refused with the place and the fix") {
  for (const auto& [content, words] : std::vector<std::pair<std::string, const char*>>{
           {"", "it has no expert ids"},
           {"1,2\n3,x\n", "line 2 has 'x' in place of an expert id"},
           {"1,2\n\n3\n4,5", "line 3 has 1 ids, but those before it have 2"},
           {"1,2\n#N/A,3\n", "line 2 has '#N/A'"},
           {"1,0.25\n", "line 1 has 0.25"},
           {"1,nan\n", "line 1 has nan"},
           {"1,1e30\n", "whole number below 16384"},
           {"1,0;2,0\n", "line 1 has '1,0'"},
           {"0,5,1\n1,7,2\n2,3,4\n3,0,9\n", "its first column counts the lines"},
           {"token,expert\n0,5\n0,1\n1,7\n1,2\n", "one id on each line"},
           {"0,1\n5,2\n7,3\n", "a token or pandas' header"},
           {"1,0,0,1\n0,1,1,0\n", "0/1 map"},
           {"Expert_ID,Token_Count\n0,90\n1,12\n", "the experts' loads"},
           {"0,5\n0,1\n1,7\n1,2\n2,4\n2,3\n3,0\n3,9\n", "number 1 of its tokens never falls"},
           {std::string(2 << 20, '1'), "line 1 is above the limit"},
           {"[5, 1, 7, 2, 4, 30]", "does not tell the top-k"},
           {R"({"0": {"0": 5, "1": 2}, "1": {"0": 1, "1": 4}})", "in place of an expert id"},
           {R"({"topk_ids": [1, 2]} {"topk_ids": [3,)", "JSON is damaged"},
           {"# a run\n{\"topk_ids\": [1, 2]}\n", "JSON is damaged after 0 tokens"},
           {"text,experts\n\",1\nb,2\n", "line 2 has a stray quote"},
           {"expert\ttext\n30\t\"\n0\t\"\n13\ta\n", "line 2 has a stray quote"},
           {"[[1, 2], [3, null]]", "token 2 has more than numbers"},
           {std::string(100'000, '[') + std::string(100'000, ']'), "nested too deeply"},
           {"w\texpert0\texpert1\na\t0\t9\n\"\t1\t2\nb\t3\t4\n\"\t5\t6\nc\t7\t8\n", "line 3 has"},
           {"# laneway routing trace, version 2\n1,2\n", "Update Laneway"},
           {"PK\3\4\0\0"s, "neither text nor a .npy file"},
           {npy("<i8", "False", "(4, 3)", bytesOf<int64_t>({1, 2})), "its shape has 12 elements, but it holds 2"},
           {npy("|O", "False", "(1,)", "x"), "not plain numbers"},
           {"\x93NUMPY\x01", "its header is cut short"}}) {
    CHECK_THROWS_WITH(readTrace(TraceFile(content).path()), contains(words));
  }
  CHECK_THROWS_WITH(readTrace(ScratchFolder().path() / "none"), contains("none: No such file"));
}

TEST_CASE("a first id of 0 under a header is a token") {
  CHECK(readTrace(TraceFile("expert\n0\n17\n").path()).ids == std::vector<int64_t>{0, 17});
}

TEST_CASE("the user can say what is ambiguous in a trace") {
  const std::vector<int64_t> ids{0, 1, 5, 5};
  CHECK(readTrace(TraceFile("# laneway routing trace, version 1\n0,1\n5,5\n").path()).ids == ids);
  CHECK(readTrace(TraceFile("a,b,c\n0,9,1\n5,9,5\n").path(), {"a", "c"}).ids == ids);
  CHECK(readTrace(TraceFile("9,0,1\n9,5,5\n").path(), {"2", "3"}).ids == ids);
  CHECK(readTrace(TraceFile(R"({"a": [[0, 1], [5, 5]], "b": 2})").path(), {"a"}).ids == ids);
  CHECK_THROWS_WITH(readTrace(TraceFile("a,b\n3,1\n").path(), {"c"}), contains("no column 'c'"));
}

TEST_CASE("a damaged trace is read or refused, and never more") {
  const std::string clean = GENERATE(values<std::string>(
      {"text,top_k,experts\n\"a\n\",2,\"[5, 1]\"\n#,2,[2, 3]\n", "# laneway routing trace, version 1\n5 1\n2 3\n",
       R"({"top_k": 2} {"topk_ids": [5, 1]} {"topk_ids": [[2, 3]]})", npy("|i1", "True", "(2, 1, 2)", "\5\1\2\3")}));
  std::mt19937 random(clean.size());
  for (int round = 0; round < 300; ++round) {
    std::string content = clean;
    for (int change = 0; change <= round % 3; ++change)
      content.replace(random() % content.size(), random() % 3, clean.substr(random() % clean.size(), random() % 4));
    INFO(content);
    try {
      const Trace trace = readTrace(TraceFile(content).path());
      CHECK(trace.ids.size() == trace.tokens() * trace.topk);
      CHECK(std::ranges::max(trace.ids) == trace.experts - 1);
    } catch (const Error& error) {
      CHECK_THAT(error.what(), contains("cannot read"));
    }
  }
}

TEST_CASE("the benchmark deals a trace over the ranks, and repeats it for more tokens") {
  const TraceFile file("1,0\n3,2\n2,-1\n3,2\n0,3\n");
  const std::string bench = "bench --emulate --json --ranks 2 --hidden 64 --routing " + file.path();
  const auto rowsBack = [](const nlohmann::json& result, int rank) {
    return result["combine"]["links"][rank]["stored_bytes"].get<int>() / 128;
  };
  const auto plain = resultsOf(laneway(bench)).at(0);
  CHECK(std::tuple(plain["tokens"], plain["experts"], plain["topk"]) == std::tuple(2, 4, 2));
  CHECK(std::pair(rowsBack(plain, 0), rowsBack(plain, 1)) == std::pair(0, 1));
  const auto repeated = resultsOf(laneway(bench + " --tokens 10")).at(0);
  CHECK(std::pair(rowsBack(repeated, 0), rowsBack(repeated, 1)) == std::pair(4, 8));
  CHECK_THAT(laneway(bench).output, contains("Read 5 tokens at top-2, with ids below 4, from all columns."));
  CHECK_THAT(laneway(bench + " --experts 2").output, contains("line 2 of trace names expert 3"));
  CHECK_THAT(laneway(bench + " --topk 3").output, contains("has 2 ids for each token"));
}

}  // namespace laneway
