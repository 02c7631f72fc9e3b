"""What ClearML server 2.3.0 does with each call, traps included. `tasks.get_all` is the method `tasks_get_all`."""

import copy
import random
import re
import time
import uuid
from datetime import UTC, datetime

PAGE_LIMIT = 500
WATCHDOG = "Forced stop (non-responsive)"
TRANSITIONS = {
    "created": {"created", "queued", "in_progress"},
    "queued": {"created", "queued", "in_progress", "stopped"},
    "in_progress": {"created", "in_progress", "stopped", "failed", "completed"},
    "stopped": {"created", "queued", "in_progress", "stopped", "failed", "completed", "published"},
    "failed": {"created", "queued", "stopped", "failed", "published"},
    "completed": {"created", "in_progress", "completed", "published"},
    "closed": {"created", "stopped", "failed", "published"},
    "published": set(),
}
EDITABLE = {"name", "type", "comment", "project", "parent", "tags", "system_tags", "script", "container", "runtime"}
EDITABLE |= {"hyperparams", "configuration", "execution", "models", "output"}
TASK_FIELDS = EDITABLE | {"id", "company", "user", "status", "status_reason", "status_message", "status_changed"}
TASK_FIELDS |= {"created", "started", "completed", "published", "active_duration", "last_update", "last_change"}
TASK_FIELDS |= {"last_worker", "last_worker_report", "last_iteration", "last_metrics", "enqueue_status"}
LIST_STATS = ("cpu_usage", "cpu_temperature", "gpu_usage", "gpu_temperature", "gpu_memory_used", "gpu_memory_free")
OWNER = {"company": "c" * 32, "user": "tester"}


class Refusal(Exception):
    def __init__(self, code, subcode, message):
        super().__init__(f"{code}/{subcode}: {message}")
        self.code, self.subcode, self.message = code, subcode, message


def now():
    return datetime.now(UTC).isoformat(timespec="microseconds")


def dig(document, path):
    for key in path.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return document


def project(document, paths):
    result = {}
    for path in paths:
        *parents, last = path.split(".")
        source, target = document, result
        for key in parents:
            if not isinstance(source := source.get(key), dict):
                break
            target = target.setdefault(key, {})
        else:
            if last in source:
                target[last] = source[last]
    return result


def matches(value, wanted):
    """A list filter: any of the plain items, and none of those that begin with a minus."""
    values = set(value) if isinstance(value, list) else {value}
    wanted = [item for item in ([wanted] if isinstance(wanted, str) else wanted) if not str(item).startswith("__$")]
    excluded = {item[1:] for item in wanted if str(item).startswith("-")}
    included = {item for item in wanted if not str(item).startswith("-")}
    return not values & excluded and (not included or bool(values & included))


def select(table, name=None, only_fields=None, order_by=(), page=0, page_size=None, search_hidden=False, **filters):
    if page < 0:
        raise Refusal(400, 12, "Validation error (page must be >=0): field=page")
    try:
        pattern = re.compile(name or "")
    except re.error as error:
        raise Refusal(400, 21, f"Malformed regular expression: err={error}") from None
    ids = filters.get("id")  # an empty list is no filter
    found = [table[key] for key in ([ids] if isinstance(ids, str) else ids) if key in table] if ids else table.values()
    found = [item for item in found if pattern.search(item["name"])]
    for key in ("status", "type", "project", "parent", "task", "uri", "tags", "system_tags", "execution.queue"):
        if filters.get(key):
            found = [item for item in found if matches(dig(item, key), filters[key])]
    if patterns := filters.get("_all_"):
        wanted = re.compile(patterns["pattern"])
        found = [item for item in found if all(wanted.search(str(dig(item, key))) for key in patterns["fields"])]
    if not (ids or search_hidden):
        found = [item for item in found if "hidden" not in item["system_tags"]]
    found.sort(key=lambda item: item["id"])  # never the order of the request
    for key in reversed(order_by or ()):
        found.sort(key=lambda item: str(dig(item, key.lstrip("-"))), reverse=key.startswith("-"))
    size = min(page_size or PAGE_LIMIT, PAGE_LIMIT)
    return [project(item, only_fields) if only_fields else item for item in found[page * size : (page + 1) * size]]


def lookup(table, key, subcode, kind):
    if not isinstance(key, str):
        raise Refusal(400, 12, f"Validation error (error for field '{kind}': value is wrong, expected type str)")
    if key not in table:
        raise Refusal(400, subcode, f"Invalid {kind} id: id={key}")
    return table[key]


def insert(table, **fields):
    if len(fields["name"]) < 3:
        raise Refusal(400, 800, "Data validation error: name=String value is too short")
    key = uuid.uuid4().hex
    stamps = {"created": now(), "last_update": now()}
    table[key] = {"tags": [], "system_tags": [], **fields, **OWNER, **stamps, "id": key}
    return {"id": key}


class Endpoints:
    def __init__(self):
        self.tasks, self.queues, self.projects, self.models, self.workers, self.events = {}, {}, {}, {}, {}, {}
        self.damaged = set()  # a fault to inject: every read that includes one of these tasks fails
        insert(self.queues, name="default", system_tags=["default"], entries=[])

    def _check_documents(self, keys):
        if any(key in self.damaged for key in keys if isinstance(key, str)):
            raise Refusal(500, 0, "Invalid data to create a `Task` instance")

    def _task(self, key):
        self._check_documents([key])
        return lookup(self.tasks, key, 101, "task")

    def _queue(self, key):
        return lookup(self.queues, key, 701, "queue")

    def debug_ping(self, **_):
        return {"msg": "ClearML server"}

    def server_info(self, **_):
        return {"version": "2.3.0", "build": "", "commit": "", "api_version": "2.34"}

    def users_get_current_user(self, **_):
        return {"user": {"id": OWNER["user"], "name": "Tester", "company": {"id": OWNER["company"], "name": "clearml"}}}

    # Queues

    def queues_create(self, name, tags=(), **_):
        if any(queue["name"] == name for queue in self.queues.values()):
            raise Refusal(400, 801, f"Value combination already exists: name={name}")
        return insert(self.queues, name=name, tags=list(tags), entries=[])

    def queues_update(self, queue, tags, **_):
        self._queue(queue)["tags"] = tags
        return {"updated": 1}

    def queues_delete(self, queue, **_):
        del self.queues[self._queue(queue)["id"]]
        return {"deleted": 1}

    def queues_get_all(self, max_task_entries=None, **query):
        def cut(queue):
            return {**queue, "entries": queue["entries"][:max_task_entries]} if "entries" in queue else queue

        return {"queues": [cut(queue) for queue in select(self.queues, **query)]}

    def queues_get_by_id(self, queue, **_):
        return {"queue": self._queue(queue)}

    def queues_get_default(self, **_):
        return select(self.queues, system_tags=["default"], only_fields=["id", "name"])[0]

    def queues_get_num_entries(self, queue, **_):
        return {"num": len(self._queue(queue)["entries"])}

    def queues_peek_task(self, queue, **_):
        return {"task": next((entry["task"] for entry in self._queue(queue)["entries"]), None)}

    def queues_get_next_task(self, queue, task=None, get_task_info=False, **_):
        entries = self._queue(queue)["entries"]
        if not entries or task not in (None, entries[0]["task"]):
            return {}
        entry = entries.pop(0)
        document = self.tasks.get(entry["task"])
        if document and document["status"] == "stopped":
            document["status"] = "queued"
        return {"entry": entry, **({"task_info": OWNER} if document and get_task_info else {})}

    def queues_add_task(self, queue, task, **_):
        entries = self._queue(queue)["entries"]
        if any(entry["task"] == task for entry in entries):
            raise Refusal(400, 706, f"Failed adding task to queue since task is already queued: task={task}")
        entries.append({"task": task, "added": now()})
        if task in self.tasks:
            self.tasks[task]["execution"]["queue"] = queue
        return {"added": 1}

    def queues_remove_task(self, queue, task, **_):
        if not self._unqueue(task, [self._queue(queue)]):
            raise Refusal(400, 703, f"Invalid queue id or task not in queue: task={task}, id={queue}")
        return {"removed": 1}

    def queues_move_task_to_front(self, queue, task, **_):
        self.queues_remove_task(queue, task)
        self.queues[queue]["entries"].insert(0, {"task": task, "added": now()})
        return {"position": 0}

    def _unqueue(self, task, queues=None):
        found = [(q, e) for q in (self.queues.values() if queues is None else queues) for e in q["entries"]]
        return [queue["entries"].remove(entry) for queue, entry in found if entry["task"] == task]

    # Task documents

    def tasks_create(self, name, type, **fields):
        blank = {key: {} for key in ("output", "hyperparams", "configuration", "runtime", "container", "last_metrics")}
        blank |= {"execution": {"parameters": {}, "artifacts": []}, "models": {"input": [], "output": []}}
        task = insert(self.tasks, name=name, type=type, status="created", last_iteration=0, **blank)["id"]
        self.tasks_edit(task, **fields)
        return {"id": task}

    def tasks_clone(self, task, new_task_overrides=None, **new):
        fields = copy.deepcopy({key: value for key, value in self._task(task).items() if key in EDITABLE})
        fields |= {"runtime": {}, "execution": {}, "system_tags": [], "models": {"input": [], "output": []}}
        fields["parent"] = fields.get("parent") or task  # so a clone of a clone is its sibling
        fields |= {key.removeprefix("new_task_"): value for key, value in new.items() if value is not None}
        return self.tasks_create(**{**fields, **(new_task_overrides or {})})

    def tasks_get_by_id(self, task, **_):
        return {"task": self._task(task)}

    def tasks_get_all(self, **query):
        for path in query.get("only_fields") or ():
            if path.split(".")[0] not in TASK_FIELDS:
                raise Refusal(400, 14, f'Lookup error: err=Cannot resolve field "{path}"')
        self._check_documents(query.get("id") or ())
        return {"tasks": select(self.tasks, **query)}

    def tasks_edit(self, task, force=False, **fields):
        document = self._task(task)
        if not force and document["status"] != "created":
            raise Refusal(400, 110, f"Invalid task status: expected=created, status={document['status']}")
        if "output_dest" in fields:
            fields["output"] = {"destination": fields["output_dest"]}
        for key in fields.keys() & (EDITABLE | {"status"}):
            if key in ("script", "execution", "output"):
                merged = {**document.get(key, {}), **fields[key]}
                defaults = {"binary": "python", "requirements": {}} if key == "script" else {}
                document[key] = defaults | {name: value for name, value in merged.items() if value is not None}
            else:
                document[key] = fields[key]
        document["last_update"] = now()
        return {"updated": 1, "fields": {}}

    def tasks_update(self, task, **fields):
        names = fields.keys() & {"name", "comment", "tags", "system_tags", "project", "status_message"}
        self._task(task).update({name: fields[name] for name in names})
        return {"updated": int(bool(names)), "fields": {}}

    def tasks_set_requirements(self, task, requirements, **_):
        return self.tasks_edit(task, True, script={"requirements": requirements})

    def tasks_edit_hyper_params(self, task, hyperparams, **_):
        for item in hyperparams:
            self._task(task)["hyperparams"].setdefault(item["section"], {})[item["name"]] = item
        return {"updated": 1}

    def tasks_edit_configuration(self, task, configuration, **_):
        self._task(task)["configuration"].update({item["name"]: item for item in configuration})
        return {"updated": 1}

    def tasks_add_or_update_artifacts(self, task, artifacts, **_):
        execution = self._task(task)["execution"]
        execution["artifacts"] = list({item["key"]: item for item in (*execution["artifacts"], *artifacts)}.values())
        return {"updated": 1}

    def tasks_add_or_update_model(self, task, name, model, type, **_):
        models = self._task(task)["models"]
        models[type] = [*(item for item in models[type] if item["name"] != name), {"name": name, "model": model}]
        return {"updated": 1}

    def tasks_ping(self, task, **_):
        self.tasks.get(task, {})["last_update"] = now()
        return {}

    def tasks_delete(self, task, force=False, **_):
        if self._task(task)["status"] != "created" and not force:
            raise Refusal(400, 123, f"Task cannot be deleted (due to status, use force=True): task={task}")
        self._unqueue(task)
        del self.tasks[task]
        return {"deleted": True}

    # Task status

    def _move(self, task, status, force=False, status_reason="", status_message="", **_):
        document = self._task(task)
        if not force and status not in TRANSITIONS[document["status"]]:
            change = f"current_status={document['status']}, new_status={status}"
            raise Refusal(400, 110, f"Invalid task status (Invalid status change): {change}")
        fields = {"status": status, "status_reason": status_reason, "status_message": status_message}
        fields |= {"status_changed": now(), "last_update": now()}
        document.update(fields)
        return {"updated": 1, "fields": fields}

    def tasks_started(self, task, **request):
        lookup(self.tasks, task, 10, "object")
        reply = self._move(task, "in_progress", **request)
        self.tasks[task].setdefault("started", now())
        return {"started": 1, **reply}

    def _end(self, task, status, **request):
        reply = self._move(task, status, **request)
        self.tasks[task]["completed"] = now()
        return reply

    def tasks_stopped(self, task, **request):
        return self._end(task, "stopped", **request)

    def tasks_failed(self, task, **request):
        return self._end(task, "failed", **request)

    def tasks_completed(self, task, publish=False, **request):
        reply = self._end(task, "completed", **request)
        return {**(self.tasks_publish(task, **request) if publish else reply), "published": int(publish)}

    def tasks_publish(self, task, **request):
        return self._move(task, "published", **request)

    def tasks_stop(self, task, force=False, status_reason="", **_):
        document = self._task(task)
        age = datetime.now(UTC) - datetime.fromisoformat(document["last_update"])
        watched = "last_worker" in document and age.total_seconds() < 600
        if watched and document["status"] != "queued" and "development" not in document["system_tags"]:
            return self._move(task, document["status"], force, status_reason, "stopping")
        if document["status"] == "queued":
            self._unqueue(task)
        return self._move(task, "stopped", force, status_reason, "Stopped by tester")

    def tasks_enqueue(self, task, queue=None, queue_name=None, **request):
        document = self._task(task)
        if queue_name:
            known = select(self.queues, name=f"^{re.escape(queue_name)}$")
            queue = (known[0] if known else self.queues_create(queue_name))["id"]
        queue, before = queue or self.queues_get_default()["id"], document["status"]
        reply = self._move(task, "queued", **request)
        try:
            self.queues_add_task(queue, task)
        except Refusal:
            self._move(task, before, True, "failed enqueueing")
            raise
        if before != "queued":
            document["enqueue_status"] = before
        document["system_tags"] = [tag for tag in document["system_tags"] if tag != "development"]
        self._unqueue(task, [other for other in self.queues.values() if other["id"] != queue])
        return {"queued": 1, **reply}

    def tasks_dequeue(self, task, new_status=None, **request):
        self._unqueue(task)
        document = self.tasks.get(task, {})
        if document.get("status") not in ("queued", "in_progress"):
            return {"dequeued": 1, "updated": 0}
        status = new_status or document.pop("enqueue_status", "created")
        return {"dequeued": 1, **self._move(task, status, **{**request, "force": True})}

    def tasks_archive(self, tasks, **_):
        for task in tasks:
            self.tasks_dequeue(task, "stopped" if self.tasks[task]["status"] == "in_progress" else None)
            self.tasks[task].setdefault("system_tags", []).append("archived")
        return {"archived": len(tasks)}

    def tasks_reset(self, task, force=False, **_):
        reply = self._move(task, "created", force, "reset", "reset")
        self._unqueue(task)
        self.events.pop(task, None)
        document = self.tasks[task]
        document.update(runtime={}, execution={"parameters": {}, "artifacts": []})
        for key in ("last_worker", "started", "completed", "enqueue_status"):
            document.pop(key, None)
        return reply

    def watchdog_run(self, task):
        """No endpoint of the real server: what its watchdog does to a task that has been silent for two hours."""
        return self._move(task, "stopped", False, WATCHDOG, WATCHDOG)

    # Events

    def events_add(self, **event):
        return self.events_add_batch([event])

    def events_add_batch(self, lines):
        if not lines:
            raise Refusal(400, 17, "Batch request contains no items")
        if any("_id" in event or isinstance(event.get("timestamp"), str) for event in lines):
            raise Refusal(500, 100, "General data error: err=1 document(s) failed to index.")
        errors = {}
        for event in lines:
            task = self.tasks.get(event.get("task"))
            if not task or (task["status"] == "published" and not event.get("allow_locked")):
                reason = f"Invalid task id {event.get('task')}"
                errors[reason] = errors.get(reason, 0) + 1
                continue
            stored = {"timestamp": int(time.time() * 1000), **event, "@timestamp": now()}
            self.events.setdefault(task["id"], []).append(stored)
            task["last_update"] = now()
        if sum(errors.values()) == len(lines):
            raise Refusal(400, 131, f"Events not added: {errors}")
        return {"added": len(lines) - sum(errors.values()), "errors": sum(errors.values()), "errors_info": errors}

    def events_get_task_events(self, task, event_type=None, **_):
        found = [event for event in self.events.get(self._task(task)["id"], ()) if event_type in (None, event["type"])]
        return {"events": found, "returned": len(found), "total": len(found)}

    def events_get_task_log(self, task, batch_size=5000, navigate_earlier=True, from_timestamp=None, **_):
        everything, sign = self.events_get_task_events(task, "log")["events"], -1 if navigate_earlier else 1
        found = [e for e in everything if from_timestamp is None or sign * (e["timestamp"] - from_timestamp) > 0]
        random.shuffle(found)  # events with equal timestamps come in no fixed order
        found.sort(key=lambda event: sign * event["timestamp"])
        if len(found) > batch_size:
            found = [e for e in found if sign * (e["timestamp"] - found[batch_size - 1]["timestamp"]) <= 0]
        return {"events": found, "returned": len(found), "total": len(everything)}

    # Workers

    def workers_register(self, worker, queues=(), timeout=600, tags=None, **_):
        for queue in queues:
            self._queue(queue)
        self.workers[worker] = {"id": worker, "queues": queues, "tags": tags or [], "register_timeout": timeout}
        self.workers[worker] |= {"register_time": now(), "last_activity_time": now()}
        return {}

    def workers_unregister(self, worker, **_):
        self.workers.pop(worker, None)
        return {}

    def workers_status_report(self, worker, timestamp, task=None, queue=None, machine_stats=None, **request):
        if any(not isinstance((machine_stats or {}).get(key, []), list) for key in LIST_STATS):
            raise Refusal(400, 12, "Validation error (error for field 'machine_stats': expected type list)")
        if worker not in self.workers:
            self.workers_register(worker)
        entry = self.workers[worker]
        if task:
            self._task(task).update(last_worker=worker, last_worker_report=now(), last_update=now())
        entry.update({key: request[key] for key in ("queues", "tags") if request.get(key) is not None})
        entry.update(task=task, queue=queue, last_activity_time=now(), last_report_time=now())
        if machine_stats:
            entry["machine_stats"] = machine_stats
        return {}

    def workers_get_all(self, **_):
        def named(table, key):
            return {"id": key, "name": table.get(key, {}).get("name", "")}

        def view(entry):
            shown = {key: value for key, value in entry.items() if key not in ("task", "queue", "machine_stats")}
            shown["queues"] = [named(self.queues, queue) for queue in entry["queues"]]
            for key, table in (("task", self.tasks), ("queue", self.queues)):
                if entry.get(key):
                    shown[key] = named(table, entry[key])
            owners = {key: {"id": value, "name": key} for key, value in OWNER.items()}
            return {**shown, **owners, "ip": "127.0.0.1", "system_tags": []}

        def alive(entry):
            age = datetime.now(UTC) - datetime.fromisoformat(entry["last_activity_time"])
            return age.total_seconds() < entry["register_timeout"]

        return {"workers": [view(entry) for entry in self.workers.values() if alive(entry)]}

    def workers_get_metric_keys(self, worker_ids, **_):
        keys = {key for worker in worker_ids for key in self.workers.get(worker, {}).get("machine_stats", ())}
        names = {key.split("_")[0] for key in keys}
        return {"categories": [{"name": n, "metric_keys": sorted(k for k in keys if k.startswith(n))} for n in names]}

    # Projects and models, as far as the SDK needs them

    def projects_create(self, name, system_tags=None, **_):
        return insert(self.projects, name=name, basename=name.rpartition("/")[2], system_tags=system_tags or [])

    def projects_get_all(self, **query):
        return {"projects": select(self.projects, **query)}

    def projects_get_by_id(self, project, **_):
        return {"project": lookup(self.projects, project, 401, "project")}

    def projects_update(self, project, **fields):
        lookup(self.projects, project, 401, "project").update(fields)
        return {"updated": 1, "fields": {}}

    def models_create(self, name, **fields):
        return {"created": True, **insert(self.models, name=name, **{"labels": {}, "ready": False, **fields})}

    def models_get_all(self, **query):
        return {"models": select(self.models, **query)}

    def models_get_by_id(self, model, **_):
        return {"model": lookup(self.models, model, 201, "model")}

    def models_edit(self, model, **fields):
        lookup(self.models, model, 201, "model").update(fields)
        return {"updated": 1, "fields": {}}

    models_update = models_edit
