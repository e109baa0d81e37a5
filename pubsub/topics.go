package pubsub

import (
	"slices"
	"sync"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

// maxInterned bounds the names remembered for AllTopics, which senders choose.
const maxInterned = 1 << 16

// topicSet is a subscriber's subscriptions.
type topicSet struct {
	mu     sync.RWMutex
	all    bool
	byHash map[uint64][]string

	interned map[string]string // belongs to Receive
}

// set subscribes to all the topics or unsubscribes from them, or changes nothing.
func (t *topicSet) set(topics []string, on bool) error {
	for _, topic := range topics {
		if err := checkTopic(topic); err != nil {
			return err
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, topic := range topics {
		if topic == AllTopics {
			t.all = on
			continue
		}
		hash := wire.Hash(topic)
		names := slices.DeleteFunc(t.byHash[hash], func(name string) bool { return name == topic })
		if on {
			names = append(names, topic)
		}
		if t.byHash[hash] = names; len(names) == 0 {
			delete(t.byHash, hash)
		}
	}
	return nil
}

// match reports whether topic is subscribed to, and gives its name unless that is
// only through AllTopics.
func (t *topicSet) match(topic wire.Topic) (name string, ok bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for _, name := range t.byHash[topic.Hash] {
		if name == string(topic.Name) {
			return name, true
		}
	}
	return "", t.all
}

// name returns the topic as a string, or "" if it is not subscribed to.
func (t *topicSet) name(topic wire.Topic) string {
	name, ok := t.match(topic)
	if !ok || name != "" {
		return name
	}
	if name, ok = t.interned[string(topic.Name)]; !ok {
		if len(t.interned) == maxInterned {
			clear(t.interned)
		}
		name = string(topic.Name)
		t.interned[name] = name
	}
	return name
}

// unwanted reports that no message which begins in d is subscribed to.
func (t *topicSet) unwanted(d *wire.Datagram) bool {
	if d.Kind == wire.Fragment {
		piece := d.Piece()
		if piece.Offset > 0 {
			return false
		}
		_, ok := t.match(piece.Topic)
		return !ok
	}
	for r := (wire.Records{Rest: d.Body}); r.Next(); {
		if r.NewTopic {
			if _, ok := t.match(r.Topic); ok {
				return false
			}
		}
	}
	return true
}
