#include "run/distributed/rank.hpp"

#include "catalog/probe.hpp"
#include "catalog/state/codec.hpp"
#include "value/messages.hpp"

namespace waypost {

std::string Rank::invite() {
  const auto lock = engine_.enter();
  probe_renaming_folders(engine_.folder(), FolderRename::ToCommit, Mirroring::Possible);
  return leave_mark(engine_.folder());
}

void Rank::join(const std::string& invitation) {
  const auto lock = engine_.enter();
  find_mark(engine_.folder(), team_, invitation);
}

std::string Rank::begin(std::int64_t step, const Metrics& metrics, bool pin) {
  const auto lock = engine_.enter();
  begun_ = engine_.begin(lock, step, metrics, pin, Shape::Directory);
  try {
    return Ticket::for_transaction(*begun_).text();
  } catch (const IoError& error) {
    engine_.drain({});
    throw engine_.with_remedy(error, 1);
  }
}

Pending<Checkpoint> Rank::save(std::string_view ticket, const RankShare& share, Feeder* feeder,
                               bool wait, bool ranks_differ, std::shared_ptr<LateCopy> late) {
  const auto lock = engine_.enter();
  const auto part = std::make_shared<RankCommit>(engine_.folder(), team_, Ticket::parse(ticket));
  const Record& record = part->record();
  const Path path = engine_.folder().path / record.name;
  const auto result = std::make_shared<Checkpoint>();
  // The transaction is kept until the others know of a failure, since their files go with it.
  const auto transaction = std::exchange(begun_, nullptr);
  const auto search = std::make_shared<NanSearch>(share.trained);
  const auto commit = [&engine = engine_, part, path, result, ranks_differ, search,
                       transaction](const Producer& produce) {
    try {
      if (transaction) {
        engine.judge_divergence(*transaction, part->assemble(*transaction, produce, *search),
                                *search);
        if (ranks_differ) {  // Release 0.1 would give every rank the values of rank 0.
          engine.raise_version();
        }
        *result = engine.commit(*transaction);
        engine.record_commit();  // A rank that hears of the save may follow `latest` at once.
        part->announce({result->size, result->diverged});
      } else {
        const Committed committed = part->deliver(produce, *search);
        *result = to_checkpoint(path, part->record(), committed.size_bytes, part->record().pinned);
        result->diverged = committed.diverged;
      }
    } catch (...) {
      part->give_up(std::current_exception());
      throw;
    }
    if (transaction) {
      engine.retire();
    }
  };
  try {
    SaveJob job{compose("step {}", record.step), path, plan_dcp_member(part->author(), share),
                commit, std::move(late)};
    search->attach(job.plan, share.by_key());
    return {engine_.submit(lock, record, std::move(job), feeder, wait), result};
  } catch (...) {
    part->give_up(std::current_exception());
    throw;
  }
}

std::string Rank::export_position() {
  const auto lock = engine_.enter();
  Record record;
  record.name = "position";
  record.commit = 1;
  record.step = engine_.position(lock).step();
  record.lineage = engine_.position(lock).lineage();
  return encode(record);
}

void Rank::import_position(const std::string& text) {
  const auto lock = engine_.enter();
  const Record record = decode_record(text).value_or(Record());
  engine_.move_to(lock, record.step, record.lineage);
}

}  // namespace waypost
