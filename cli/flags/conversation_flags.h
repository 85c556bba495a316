#pragma once

#include "cli/flags/option_table.h"
#include "tools/train/conversations/conversation_source.h"

namespace gorgon {

void declare_conversations(OptionTable& table, ConversationSource& source);

}  // namespace gorgon
