// The members of Engine by which several ranks save one checkpoint.
#include "catalog/state/codec.hpp"
#include "run/engine.hpp"
#include "value/messages.hpp"

namespace waypost {

std::string Engine::invite() {
  const auto turn = enter();
  return leave_mark(viewer_->folder());
}

void Engine::join(const std::string& invitation) {
  const auto turn = enter();
  find_mark(viewer_->folder(), team_, invitation);
}

std::string Engine::begin_together(std::int64_t step, const Metrics& metrics, bool pin) {
  const auto turn = enter();
  begun_ = begin(step, metrics, pin, Shape::Directory);
  warn_of_missing_metrics(metrics);
  return Ticket::for_transaction(*begun_).text();
}

Pending<Checkpoint> Engine::save_share(std::string_view ticket, const RankShare& share,
                                       Feeder* feeder, bool wait) {
  const auto turn = enter();
  const auto part = std::make_shared<RankCommit>(viewer_->folder(), team_, Ticket::parse(ticket));
  const Record& record = part->record();
  const Path path = viewer_->folder().path / record.name;
  const auto result = std::make_shared<Checkpoint>();
  // Kept until the others have been told of a failure, since its folder goes with it.
  const auto transaction = std::exchange(begun_, nullptr);
  const auto commit = [this, part, path, result, transaction](const Producer& produce) {
    try {
      if (transaction) {
        part->assemble(*transaction, produce);
        *result = catalog().commit(*transaction);
        catalog().retirer().apply_retention();
        part->announce(result->size);
      } else {
        const std::uint64_t size_bytes = part->deliver(produce);
        *result = to_checkpoint(path, part->record(), size_bytes, part->record().pinned);
      }
    } catch (...) {
      part->give_up(std::current_exception());
      throw;
    }
  };
  try {
    SaveJob job{compose("step {}", record.step), path, plan_dcp_member(part->author(), share),
                commit};
    return {submit(record, std::move(job), feeder, wait), result};
  } catch (...) {
    part->give_up(std::current_exception());
    throw;
  }
}

std::string Engine::standing() {
  const auto turn = enter();
  Record record;
  record.name = "standing";
  record.commit = 1;
  record.step = position_.step();
  record.lineage = position_.lineage();
  return encode(record);
}

void Engine::follow(std::string_view standing) {
  const auto turn = enter();
  const Record record = decode_record(standing).value_or(Record());
  position_.follow(record.step, record.lineage);
  step_ = record.step;
  last_save_ = std::chrono::steady_clock::now();
}

}  // namespace waypost
