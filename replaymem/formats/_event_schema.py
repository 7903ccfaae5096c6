"""The event log's proto2 messages, declared at run time to suit many protobuf releases."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_REPEATED, _OPTIONAL = _Field.LABEL_REPEATED, _Field.LABEL_OPTIONAL
_SCALARS = {"float": _Field.TYPE_FLOAT, "int32": _Field.TYPE_INT32, "bytes": _Field.TYPE_BYTES}

# Fields are numbered from 1, in this order.
_MESSAGES = {
    "Episode": [(_REPEATED, "Event", "event")],
    "Event": [
        (_REPEATED, "float", "action"),
        (_REPEATED, "State", "state"),
        (_OPTIONAL, "float", "reward"),
    ],
    "State": [
        (_REPEATED, "float", "cart_pose"),
        (_REPEATED, "float", "pole_pose"),
        (_REPEATED, "Render", "render"),
    ],
    "Render": [
        (_OPTIONAL, "int32", "height"),
        (_OPTIONAL, "int32", "width"),
        (_OPTIONAL, "bytes", "png"),
    ],
}


def _episode_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="event_log.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, (label, kind, name) in enumerate(fields, 1):
            field = message.field.add(name=name, number=number, label=label)
            if kind in _SCALARS:
                field.type = _SCALARS[kind]
            else:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Episode"))


EpisodeMessage = _episode_class()
